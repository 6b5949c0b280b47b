"""Plain torch for the kernels with which vLLM 0.35's runner keeps its batch.

They serve greedy requests without draft tokens. `rows` gives each request's row in the runner's
state, and `starts` its first token in the batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def install_batch_kernels(ops: object) -> None:
    for name, kernel in {
        "gather_block_table": _gather_tables,
        "compute_slot_mapping": _map_slots,
        "prepare_prefill_inputs": _take_prompts,
        "prepare_pos_seq_lens": _number_positions,
        "combine_sampled_and_draft_tokens": _take_sampled,
        "get_prompt_logprobs_token_ids": _following_tokens,
        "gumbel_sample": lambda logits, *_: logits.argmax(dim=-1),
        "post_update": _note_sampled,
    }.items():
        setattr(ops, f"{name}_cpu", kernel)


def _spans(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, tuple[int, int]]]:
    return zip(rows.tolist(), itertools.pairwise(starts.tolist()), strict=False)


def _gather_tables(tables: Tensor, output: Tensor, rows: Tensor, lengths: Any, _: int) -> None:
    for place, row in enumerate(rows.tolist()):
        output[place, : lengths[row]] = tables[row, : lengths[row]]


def _map_slots(
    tables: Tensor, slots: Tensor, rows: Tensor, starts: Tensor, positions: Tensor, *more: Any
) -> None:
    size, _, padding = more
    slots.fill_(padding)
    for row, (start, end) in _spans(rows, starts):
        places = positions[start:end]
        slots[start:end] = tables[row, places // size] * size + places % size


def _take_prompts(inputs: Tensor, _: Tensor, rows: Tensor, starts: Tensor, *state: Tensor) -> None:
    tokens, prompt_lengths, computed = state
    for row, (start, end) in _spans(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[start:end] = tokens[row, computed[row] :][: end - start]


def _number_positions(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for place, (row, (start, end)) in enumerate(_spans(rows, starts)):
        positions[start:end] = computed[row] + torch.arange(end - start)
        lengths[place] = computed[row] + end - start


def _take_sampled(
    inputs: Tensor, rows: Tensor, sampled: Tensor, starts: Tensor, *state: Any
) -> Tensor:
    lengths, prompt_lengths = state[:2]
    last_places = starts[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompt_lengths[rows]
    inputs[last_places[decoding]] = sampled.flatten()[rows[decoding]].to(inputs.dtype)
    return last_places


def _following_tokens(
    _: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    spans = _spans(rows, starts)
    return torch.cat([tokens[r, computed[r] + 1 :][: end - at] for r, (at, end) in spans]).long()


def _note_sampled(rows: Tensor, computed: Tensor, last: Tensor, *more: Any) -> None:
    _, sampled, counts, _, starts, tokens, totals = more
    for place, (row, (start, end)) in enumerate(_spans(rows, starts)):
        computed[row] += end - start
        if counts[place]:
            last[row] = tokens[row, totals[row]] = sampled[place, 0]
            totals[row] += 1
