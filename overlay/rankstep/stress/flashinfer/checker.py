"""Judges what FlashInfer's ranks have picked and timed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from rankstep.stress.flashinfer.costs import fastest_for
from rankstep.stress.flashinfer.scenarios import RUNNABLE
from rankstep.stress.history import Event
from rankstep.stress.tuning import script
from rankstep.stress.tuning.checker import WarmUpChecker
from rankstep.stress.tuning.script import Op, at


class GroupChecker(WarmUpChecker):
    """The judge of one history of FlashInfer's warm-ups."""

    def __init__(self, begin: Event) -> None:
        super().__init__(begin, RUNNABLE[begin["scenario"]])

    def _judge_op(self, op: Op, results: dict[int, dict[str, Any]]) -> None:
        places, like_stock = range(len(results)), self._warm_up.like_stock
        agreed: dict[int, int | None] = {}
        for place, (rank, result) in enumerate(results.items()):
            says = f"op {op.name}: rank {rank}"
            for tokens in script.buckets_up_to(at(op.tokens, place) * bool(at(op.calls, place))):
                pick, fastest = result["picks"].get(str(tokens)), fastest_for(op, tokens, places)
                # Upstream gives up a call at the first profile for which it has no memory.
                is_short = any(0 < n <= tokens for n in op.short_of_memory) and not op.recovers
                is_own = (is_short and any(op.cached)) or self._may_be_tuned_twice(op)
                if agreed.setdefault(tokens, pick) != pick and not is_own:
                    self._violate(f"{says} picks {pick} for {tokens} tokens, and a peer another")
                # Ranks that tune without some peers may rightly prefer another tactic.
                teams = [places] if like_stock else _subsets(places)
                allowed = [fastest_for(op, tokens, team) for team in teams]
                if pick not in allowed and not (is_short and pick is None):
                    self._violate(f"{says} picks {pick} for {tokens} tokens, not {fastest}")
            most = _timings_on_stock(op, place)
            if like_stock and result["timings"] > most:
                self._violate(f"{says} made {result['timings']} timings, and stock {most}")

    def _may_be_tuned_twice(self, op: Op) -> bool:
        """After an op that some ranks skip, they are out of step until the next collective."""
        ops, is_out_of_step = self._warm_up.ops, False
        for each in ops[: ops.index(op) + 1] if op in ops else ():
            is_out_of_step |= 0 in each.calls
            is_out_of_step &= each is op or not each.then_all_reduce
        # A rank that comes later takes the earlier one's pick, unless something else is amiss too.
        differs = any(own[1:] for own in (op.cached, op.tactics, op.short_of_memory))
        has_namesake = [other.tuned_as for other in ops].count(op.tuned_as) > 1
        return op.may_differ or (is_out_of_step and (differs or has_namesake))


def _subsets(places: range) -> list[Sequence[int]]:
    return [team for size in places for team in itertools.combinations(places, size + 1)]


def _timings_on_stock(op: Op, place: int) -> int:
    lacking = set(script.buckets_up_to(op.tokens[0])) - set(script.buckets_up_to(op.cached[0]))
    return len(lacking) * len(at(op.tactics, place))


new_checker = GroupChecker
