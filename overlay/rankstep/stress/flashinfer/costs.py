"""What a tactic costs on each rank, and so which one the ranks' average makes the fastest."""

from __future__ import annotations

from collections.abc import Sequence

from rankstep.stress.tuning import script
from rankstep.stress.tuning.script import Op, at


def microseconds(op: Op, tokens: int, tactic: int, place: int) -> int:
    """Neighbours each have a favourite that is slow on the other, so they differ if tuned alone."""
    behind = (tactic - script.fastest(op.name, tokens)) % script.TACTICS
    if behind in (1, 2):
        return 30 if behind == 1 + place % 2 else 300 + 40 * behind
    return 400 + 60 * behind if behind else 60


def fastest_for(op: Op, tokens: int, places: Sequence[int]) -> int | None:
    """Among the tactics that work on all of these ranks."""
    usable = [
        tactic
        for tactic in range(script.TACTICS)
        if all(tactic in at(op.tactics, p) and tactic not in at(op.failing, p) for p in places)
    ]
    totals = {t: sum(microseconds(op, tokens, t, place) for place in places) for t in usable}
    return min(totals, key=totals.__getitem__, default=None)
