"""A stand-in for the engine around TensorRT-LLM's `_run_autotuner_warmup`. Also a template."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tensorrt_llm._torch.autotuner import AutoTuner, autotune

from rankstep.stress.trtllm.standin.eras import AUTUMN, ERA, MAY


@dataclass
class WarmUpHome:
    mapping: Any
    dist: Any
    forward: Callable[[int], None]

    def _create_warmup_request(self, free_tokens: int) -> int | None:
        return free_tokens or None

    @contextmanager
    def _release_batch_context(self, batch: int | None) -> Iterator[int | None]:
        yield batch

    def _general_warmup(self, resource_manager: int) -> None:
        if ERA >= MAY:
            try:
                self._general_warmup_impl(resource_manager)
            except torch.OutOfMemoryError:
                if ERA >= AUTUMN:
                    raise
                print("skipped a forward of the general warm-up")
        else:
            self._general_warmup_impl(resource_manager)

    def _general_warmup_impl(self, resource_manager: int) -> None:
        with self._release_batch_context(self._create_warmup_request(resource_manager)) as batch:
            if ERA >= AUTUMN:
                self._all_have_warmup_batch(batch)
            if batch:
                self.forward(batch)

    def _run_autotuner_warmup(self, resource_manager: int) -> None:
        tuner = AutoTuner.get()
        tuner.setup_distributed_state(self.mapping, self.dist)
        with autotune(cache_path=os.environ.get("TLLM_AUTOTUNER_CACHE_PATH")):
            batch = self._create_warmup_request(resource_manager)
            if ERA >= AUTUMN:
                self._all_have_warmup_batch(batch)
            if batch:
                self.forward(batch)
                tuner.cache_pp_recv()
                tuner.cache_pp_send()
                tuner.clean_pp_flag()

    if ERA >= AUTUMN:

        def _all_have_warmup_batch(self, batch: int | None) -> None:
            if len(set(self.dist.tp_allgather(batch is None))) > 1:
                raise RuntimeError("some ranks got no warm-up batch")
