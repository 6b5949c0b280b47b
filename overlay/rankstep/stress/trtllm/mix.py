"""Random warm-ups, made of everything that the overlay claims to cure."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from rankstep.stress.tuning.grid import MAX_TP
from rankstep.stress.tuning.script import TACTICS, TOKENS, Op, WarmUp

_Value = TypeVar("_Value")


def draw_warm_up(rng: random.Random) -> WarmUp:
    ops = tuple(_draw_op(rng, f"op{number}") for number in range(rng.randint(2, 5)))
    return WarmUp(ops, must_leave_together=True, runs_ahead=rng.random() < 0.5)


def draw_healthy_warm_up(rng: random.Random) -> WarmUp:
    """One that stock passes: the ranks differ only in their pace and in their cached calls."""
    ops = []
    for number in range(rng.randint(2, 5)):
        strategy = rng.choice(("INDEPENDENT", "PARALLEL", "PARALLEL", "BROADCAST", "MERGE"))
        cached = rng.choice((0, 16, TOKENS))
        repeats = (0, 1, 2, 30) if cached and strategy != "MERGE" else (0,)
        ops.append(
            Op(
                f"op{number}",
                strategy,
                tokens=(rng.choice((32, TOKENS, 100, 128)),),
                cached=(cached,),
                cached_calls=tuple(rng.choices(repeats, k=MAX_TP)),
                late_seconds=tuple(rng.choices((0, 0.3), (20, 1), k=MAX_TP)),
                then_all_reduce=rng.random() < 0.7,
            )
        )
    return WarmUp(tuple(ops), like_stock=True, runs_ahead=rng.random() < 0.5)


def _draw_op(rng: random.Random, name: str) -> Op:
    def each(chance: float, usual: _Value, choices: Sequence[_Value]) -> tuple[_Value, ...]:
        return tuple(rng.choices(choices, k=MAX_TP)) if rng.random() < chance else (usual,)

    strategy = rng.choice(("INDEPENDENT", "PARALLEL", "PARALLEL", "BROADCAST", "MERGE"))
    op = Op(
        name,
        strategy,
        cached=each(0.5, 0, (0, 16, TOKENS)),
        communicates=strategy == "PARALLEL" and rng.random() < 0.2,
        then_all_reduce=rng.random() < 0.7,
    )
    slow = each(0.2, 0, (0, 1000))
    if op.in_lockstep:
        stale = each(0.2, False, (False, True))
        return replace(op, stale=stale, extra_microseconds=slow, rank_in_key=rng.random() < 0.3)
    inner = Op(f"{name}-inner", rng.choice(("INDEPENDENT", "PARALLEL")))
    return replace(
        op,
        tokens=each(0.3, TOKENS, (32, 50, TOKENS, 100, 128)),
        # Rarely, because a rank then waits for one that does not come.
        calls=each(0.02, 2, (0, 1, 2, 3)),
        failing=each(0.1, (), ((), (rng.randrange(TACTICS),), tuple(range(TACTICS)))),
        extra_microseconds=slow if strategy == "INDEPENDENT" else (0,),
        nested=inner if rng.random() < 0.1 else None,
    )
