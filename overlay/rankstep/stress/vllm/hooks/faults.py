"""What can go wrong inside one worker of vLLM's own model runner, and what can make it slow."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed import get_ep_group, get_tp_group

from rankstep.stress.vllm.hooks.runner import RunnerHooks

INJECTED = "an injected fault"


class FaultHooks(RunnerHooks):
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
            _FAULTS[fault](float(seconds))
            return experts.forward(hidden, *args, **kwargs)

        experts.forward = forward

    def fault_in_call(self, fault: str, victim: str, method: str, seconds: str = "3600") -> None:
        """At the beginning of the next call of that method."""

        def call(*args: Any, **kwargs: Any) -> Any:
            delattr(self, method)
            _FAULTS[fault](float(seconds))
            return getattr(self, method)(*args, **kwargs)

        if dist.get_rank() == int(victim):
            setattr(self, method, types.MethodType(lambda _, *a, **k: call(*a, **k), self))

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


def _raise(_: float) -> None:
    raise MemoryError(INJECTED)


def _reduce_once_more(_: float) -> None:
    group = get_tp_group() if get_tp_group().world_size > 1 else get_ep_group()
    group.barrier()


def _compile(seconds: float) -> None:
    def slow_backend(graph: Any, _: object) -> Any:
        time.sleep(seconds)
        return graph

    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):
        torch.compiler.reset()
        torch.compile(lambda x: x + 1, backend=slow_backend)(torch.zeros(1))


def _compute(seconds: float) -> None:
    end, matrix = time.monotonic() + seconds, torch.ones(256, 256)
    while time.monotonic() < end:
        torch.mm(matrix, matrix)


def _run_compiler(seconds: float) -> None:
    subprocess.run([sys.executable, "-Sc", f"import time; time.sleep({seconds})"], check=True)


def _stall(seconds: float) -> None:
    time.sleep(seconds)


_FAULTS: dict[str, Callable[[float], object]] = {
    "raise": _raise,
    "stall": _stall,
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "extra": _reduce_once_more,
    "compile": _compile,
    "compute": _compute,
    "run-compiler": _run_compiler,
    "hold-gil": lambda seconds: ctypes.PyDLL(None).sleep(int(seconds)),
}
