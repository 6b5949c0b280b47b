"""The device worker of the CPU cluster."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from vllm.v1 import kv_cache_interface
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker import worker_base

from rankstep.stress import model
from rankstep.stress.cpu.batch import Batch
from rankstep.stress.cpu.environment import BLOCK_SIZE, MAX_MODEL_LENGTH, MAX_SEQUENCES
from rankstep.stress.cpu.moe import ExpertShard
from rankstep.stress.history import Writer

_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(ModelRunnerOutput)}
# Room for every sequence at full length, and vLLM's null block.
_BLOCKS = MAX_SEQUENCES * MAX_MODEL_LENGTH // BLOCK_SIZE + 1


class HarnessWorker(worker_base.WorkerBase):  # type: ignore[misc]
    def init_device(self) -> None:
        parallel = self.parallel_config
        self.device = torch.device("cpu")
        self._dp_rank: int = parallel.data_parallel_rank
        self._history = Writer(Path(os.devnull))
        self._sampled: Any = None
        self._released: set[str] = set()
        self._latch_after: dict[int, str] = {}
        self._forwards = 0
        dist.init_process_group(
            "gloo",
            init_method=f"tcp://127.0.0.1:{parallel.get_next_dp_init_port()}",
            rank=self._dp_rank,
            world_size=parallel.data_parallel_size,
        )

    def load_model(self, **_: Any) -> None:
        self._shard = ExpertShard(dist.group.WORLD, dist.new_group(), MAX_SEQUENCES)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        spec_class = getattr(kv_cache_interface, "FullAttentionSpec", None)
        spec = (spec_class or kv_cache_interface.AttentionSpec)(
            block_size=BLOCK_SIZE, num_kv_heads=1, head_size=model.HIDDEN, dtype=torch.float32
        )
        return {"layers.0.attention": spec}

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """0.35 asks for this instead of the spec."""
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

        specs = self.get_kv_cache_spec()
        return {layer: FullAttentionManager.layer_config(spec) for layer, spec in specs.items()}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBNHC"]

    def determine_available_memory(self) -> int:
        [spec] = self.get_kv_cache_spec().values()
        return int(_BLOCKS * spec.page_size_bytes)

    def initialize_cache(self, *_: Any) -> None:
        """0.17 calls this too, with what `initialize_from_config` has said already."""

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self._batch = Batch(kv_cache_config.num_blocks)

    def compile_or_warm_up_model(self) -> Any:
        self.execute_dummy_batch()
        times = getattr(worker_base, "CompilationTimes", None)
        return times(0.0, 0.0) if times else 0.0

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def reset_encoder_cache(self) -> None:
        """The model has no encoder."""

    def synchronize_device(self) -> None:
        """Every forward is over when it returns."""

    def execute_model(self, scheduler_output: Any) -> Any:
        self._batch.follow(scheduler_output)
        counts = scheduler_output.num_scheduled_tokens
        # As on a GPU, a step without tokens joins no collective; the engine runs a dummy batch.
        if not counts:
            return _output({})
        with self._forward("forward"):
            hidden = torch.stack([self._batch.attend(*item) for item in counts.items()])
            tokens = zip(counts, self._shard.forward(hidden), strict=True)
        self._sampled = _output({name: self._batch.accept(name, token) for name, token in tokens})
        return None

    def sample_tokens(self, grammar_output: Any) -> Any:
        sampled, self._sampled = self._sampled, None
        return sampled

    def execute_dummy_batch(self) -> None:
        with self._forward("dummy"):
            self._shard.forward(torch.zeros(0, model.HIDDEN, dtype=torch.int64))

    def sleep(self, level: int = 1) -> None:
        self._released = {"weights", "kv_cache"}
        self._batch.forget_cache()

    def wake_up(self, tags: list[str] | None = None) -> None:
        self._released -= set(tags or self._released)

    @contextmanager
    def _forward(self, place: str) -> Iterator[None]:
        if self._released:
            raise RuntimeError(f"a forward touched released memory: {sorted(self._released)}")
        with self._history.inside(self._dp_rank, place):
            yield
        self._forwards += 1
        if latch := self._latch_after.pop(self._forwards, None):
            self.hold_at_latch(latch)

    # The harness calls the rest through `collective_rpc`.

    def begin_scenario(self, history: str) -> None:
        self._history.close()
        self._history = Writer(Path(history))
        self._shard.experts = torch.tensor(model.experts(0, self._dp_rank))

    def load_version(self, version: int) -> None:
        with self._history.inside(self._dp_rank, "update", version=version):
            self._shard.update(version)

    def hold_at_latch(self, latch: str) -> None:
        with self._history.inside(self._dp_rank, "gate"):
            Path(latch).touch()
            while os.path.exists(latch):
                time.sleep(0.002)

    def hold_later(self, latch: str, forwards: int) -> None:
        self._latch_after[self._forwards + forwards] = latch

    def process_ids(self) -> tuple[int, int]:
        return os.getppid(), os.getpid()


def _output(tokens: dict[str, list[int]]) -> Any:
    fields = {
        "req_ids": list(tokens),
        "req_id_to_index": {name: index for index, name in enumerate(tokens)},
        "sampled_token_ids": list(tokens.values()),
    }
    return ModelRunnerOutput(**{k: v for k, v in fields.items() if k in _OUTPUT_FIELDS})
