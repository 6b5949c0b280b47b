"""A worker's sequences and paged KV cache, kept in step with vLLM's scheduler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from rankstep.stress.vllm import model
from rankstep.stress.vllm.cpu.environment import BLOCK_SIZE


@dataclass
class _Sequence:
    """One request's tokens and cache blocks."""

    tokens: list[int]
    blocks: list[int]
    computed: int


class Batch:
    """Context is read back through the scheduler's block tables, so a wrong block shows."""

    def __init__(self, blocks: int) -> None:
        self._cache = torch.zeros(blocks * BLOCK_SIZE, model.HIDDEN, dtype=torch.int64)
        self._embedding = torch.tensor(model.EMBEDDING)
        self._sequences: dict[str, _Sequence] = {}

    def forget_cache(self) -> None:
        self._cache.zero_()

    def follow(self, step: Any) -> None:
        for request_id in step.finished_req_ids:
            self._sequences.pop(request_id, None)
        for new in step.scheduled_new_reqs:
            tokens = getattr(new, "prefill_token_ids", None) or new.prompt_token_ids
            blocks = list(new.block_ids[0])
            self._sequences[new.req_id] = _Sequence(list(tokens), blocks, new.num_computed_tokens)
        cached = step.scheduled_cached_reqs
        for index, request_id in enumerate(cached.req_ids):
            sequence = self._sequences[request_id]
            sequence.computed = cached.num_computed_tokens[index]
            if request_id in getattr(cached, "resumed_req_ids", ()):
                sequence.tokens, sequence.blocks = list(cached.all_token_ids[request_id]), []
            if new_blocks := cached.new_block_ids[index]:
                sequence.blocks += new_blocks[0]

    def attend(self, request_id: str, count: int) -> torch.Tensor:
        """Cache the next `count` tokens, and return the hidden state of the last."""
        sequence = self._sequences[request_id]
        start, end = sequence.computed, sequence.computed + count
        slots = torch.tensor(
            [sequence.blocks[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE for p in range(end)]
        )
        self._cache[slots[start:]] = self._embedding[sequence.tokens[start:end]]
        sequence.computed = end
        return (torch.arange(1, end + 1)[:, None] * self._cache[slots]).sum(dim=0) % model.PRIME

    def accept(self, request_id: str, token: int) -> list[int]:
        """What the request gains from this step: nothing while its prompt is still going in."""
        sequence = self._sequences[request_id]
        if sequence.computed < len(sequence.tokens):
            return []
        sequence.tokens.append(token)
        return [token]
