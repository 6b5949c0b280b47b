"""What can go wrong in the middle of a forward of vLLM's own model runner."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed import get_ep_group, get_tp_group

from rankstep.stress.vllm.hooks.faults import FAULTS
from rankstep.stress.vllm.hooks.runner import RunnerHooks


class StepFaultHooks(RunnerHooks):
    """Each fault strikes once, in the worker with the given number across all ranks."""

    model_runner: Any

    def fault_in_step(self, fault: str, victim: str, seconds: str = "3600") -> None:
        """In the last layer's experts, at the next forward."""
        if dist.get_rank() != int(victim):
            return
        experts = self.model_runner.get_model().model.layers[-1].mlp

        def forward(hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            del experts.forward
            if fault == "skip":
                return torch.zeros_like(hidden)
            (FAULTS | {"extra": _reduce_once_more})[fault](float(seconds))
            return experts.forward(hidden, *args, **kwargs)

        experts.forward = forward

    def reduce_other_size(self, victim: str) -> None:
        """All workers all-reduce at the next forward, and the victim more than the others."""
        layer = self.model_runner.get_model().model.layers[-1]
        size = 4096 if dist.get_rank() == int(victim) else 1024

        def reduce(*_: object) -> None:
            hook.remove()
            # Gloo would abort the process at once. NCCL takes the call, and its kernel never ends.
            with mock.patch.object(get_ep_group().device_communicator, "all_reduce"):
                get_ep_group().all_reduce(torch.zeros(size))
            dist.recv(torch.zeros(1), (dist.get_rank() + 1) % dist.get_world_size())

        hook = layer.register_forward_pre_hook(reduce)


def _reduce_once_more(_: float) -> None:
    group = get_tp_group() if get_tp_group().world_size > 1 else get_ep_group()
    group.barrier()
