"""Random warm-ups: some that stock passes, and some with everything that the overlay cures."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from rankstep.stress.tuning.grid import MAX_TP
from rankstep.stress.tuning.script import BUCKETS, TACTICS, TOKENS, Op, WarmUp

_Value = TypeVar("_Value")
_ALL = tuple(range(TACTICS))


def draw_healthy_warm_up(rng: random.Random) -> WarmUp:
    """The ranks differ in their pace, their keys, their shapes and the tactics that fail."""
    ops = []
    for op in _draw_ops(rng):
        late = tuple(rng.choices((0, 0.2), (20, 1), k=MAX_TP))
        op = replace(op, late_seconds=late, width=_each(rng, 0.3, 8, (8, 16)))
        match rng.choice(("none", "failures", "collectives")) if op.cached == (0,) else "none":
            case "failures":
                op = replace(op, failing=_each(rng, 1, (), ((), (0,), (3,))))
            case "collectives":
                op = replace(op, communicates=True)
        ops.append(op)
    return WarmUp(tuple(ops), like_stock=True, runs_ahead=rng.random() < 0.5)


def draw_warm_up(rng: random.Random) -> WarmUp:
    ops = []
    for op in _draw_ops(rng):
        match rng.choice(("none", "cache", "cache", "memory", "lists", "calls")):
            case "cache":
                op = replace(op, cached=_each(rng, 1, 0, (0, 16, op.tokens[0])))
            case "memory":
                buckets = _each(rng, 1, 0, (0, 0, *BUCKETS[:2]))
                op = replace(op, short_of_memory=buckets, recovers=rng.random() < 0.5)
            case "lists":
                lists = (_ALL, _ALL[:-1], _ALL[:-3])
                op = replace(op, cached=(0,), tactics=_each(rng, 1, _ALL, lists))
            case "calls":
                # Seldom with a collective after it, because a blocked rank takes long to tell.
                calls = _each(rng, 1, 2, (0, 2, 3))
                op = replace(op, calls=calls, then_all_reduce=rng.random() < 0.1)
        ops.append(op)
    # In step, FlashInfer 0.7.3 raises for lists that differ, and for calls that pair up wrongly.
    if any(len(op.tactics) > 1 or op.tuned_as != op.name for op in ops):
        ops[:0] = Op("first", calls=(1, 0), then_all_reduce=False), Op("second")
    return WarmUp(tuple(ops), runs_ahead=rng.random() < 0.5)


def _draw_ops(rng: random.Random) -> list[Op]:
    return [
        Op(
            f"op{number}",
            tokens=(rng.choice((32, TOKENS, 100, 128)),),
            cached=(rng.choice((0, 0, 16, TOKENS)),),
            runners=rng.choice((1, 1, 2)),
            rank_in_key=rng.random() < 0.5,
            variant_of="op0" if rng.random() < 0.2 else "",
            then_all_reduce=rng.random() < 0.7,
        )
        for number in range(rng.randint(2, 5))
    ]


def _each(
    rng: random.Random, chance: float, usual: _Value, choices: Sequence[_Value]
) -> tuple[_Value, ...]:
    return tuple(rng.choices(choices, k=MAX_TP)) if rng.random() < chance else (usual,)
