"""vLLM's `CPUWorker`, with stand-ins for the kernels that its wheel lacks."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from vllm.distributed import get_world_group
from vllm.v1.worker import cpu_worker

from rankstep.engines.vllm import worker_calls
from rankstep.stress.processes.ports import unshared_port
from rankstep.stress.vllm.cpu import probe
from rankstep.stress.vllm.cpu.environment import FORWARD_MS_VARIABLE, LAYOUT
from rankstep.stress.vllm.cpu.runner import checkpoint
from rankstep.stress.vllm.cpu.runner.kernels import install_kernels
from rankstep.stress.vllm.hooks.step_faults import StepFaultHooks
from rankstep.stress.vllm.layout import SKIPPED_BARRIER, START_FAULT, WRONG_ADDRESS


class _NoDevice:
    """A stream or an event, where all work is done by the time that its launch returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    record = synchronize = wait_stream = __enter__ = __exit__ = __init__


class PlainTorchWorker(cpu_worker.CPUWorker):  # type: ignore[misc]
    """All that differs from upstream's worker lies below its model runner."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install_kernels()
        # Upstream wants a NUMA node for each worker.
        for name in ("get_visible_memory_node", "get_worker_memory_nodes"):
            setattr(cpu_worker, name, lambda *_: [0])
        super().__init__(*args, **kwargs)

    def init_device(self) -> None:
        # 0.18 refuses to start without these, which only make it faster.
        with mock.patch.dict(os.environ, LD_PRELOAD="libtcmalloc libiomp"):
            super().init_device()
        self.device = torch.device("cpu")
        # For async scheduling, which upstream does not offer on CPUs.
        vars(torch).update(Event=_NoDevice)
        vars(torch.accelerator).update(synchronize=_NoDevice)
        vars(torch.cuda).update(stream=_NoDevice, current_stream=_NoDevice)
        self.model_runner.async_output_copy_stream = _NoDevice()


class ReloadingWorker(StepFaultHooks, PlainTorchWorker):
    """That of the CPU cluster. An update loads a whole checkpoint through `reload_weights`."""

    # Also in the arm that has rankstep off.
    rankstep_forward_times = worker_calls.rankstep_forward_times
    rankstep_recording_cost = worker_calls.rankstep_recording_cost

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(vllm_config, "weight_transfer_config", None):
            from rankstep.stress.vllm.cpu.runner import gloo_transfer

            gloo_transfer.register()
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        self._variant = json.loads(Path(LAYOUT).read_text())["variant"]
        if self._variant == WRONG_ADDRESS and self._strikes_last():
            port, size = unshared_port(Path("ports")), self.parallel_config.world_size_across_dp
            nowhere = f"tcp://127.0.0.1:{port}"
            dist.init_process_group("gloo", nowhere, rank=size - 1, world_size=size)
        super().init_device()
        self._forward_seconds = int(os.environ[FORWARD_MS_VARIABLE]) / 1000
        self.set_up_hooks(get_world_group().cpu_group)
        probe.introduce_worker(self._dp_rank)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self._variant == SKIPPED_BARRIER and not self._strikes_last():
            get_world_group().barrier()

    def _strikes_last(self) -> bool:
        parallel = self.parallel_config
        later = parallel.data_parallel_size - 1 - parallel.data_parallel_rank
        if is_last := not later and self.rank == parallel.world_size - 1:
            Path(START_FAULT).touch()
        return is_last

    def update_weights(self, update_info: dict[str, Any]) -> None:
        if (version := update_info.get("version")) is None:
            super().update_weights(update_info)
            return
        with self._history.inside(self._dp_rank, "update", version=version):
            super().update_weights(update_info)

    def _load(self, version: int) -> None:
        self._reload(checkpoint.make_weights(version, self.parallel_config.data_parallel_size))

    def _update(self, version: int) -> None:
        """The first worker plays the trainer. Adding zeros to its weights makes all others wait."""
        dp = self.parallel_config.data_parallel_size
        changing = checkpoint.changing_weights(version, dp)
        sent = torch.stack([*changing.values()]) * (dist.get_rank() == 0)
        dist.all_reduce(sent)
        self._reload(checkpoint.make_weights(0, dp) | dict(zip(changing, sent, strict=True)))

    def _reload(self, weights: checkpoint.Weights) -> None:
        self.reload_weights(weights_iterator=iter(weights.items()))
