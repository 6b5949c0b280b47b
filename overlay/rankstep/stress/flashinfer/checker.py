"""Judges what FlashInfer's ranks have picked and timed."""

from __future__ import annotations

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
        places = range(len(results))
        agreed: dict[str, int] = {}
        for place, (rank, result) in enumerate(results.items()):
            picks, says = result["picks"], f"op {op.name}: rank {rank}"
            if not result["facts"]["calls"]:
                continue
            for tokens in script.buckets_up_to(at(op.tokens, place)):
                pick, fastest = picks.get(str(tokens)), fastest_for(op, tokens, places)
                if pick is None and fastest is not None and op.calls[:1] != (1,):
                    self._violate(f"{says} has no tactic for {tokens} tokens")
                if agreed.setdefault(str(tokens), pick) != pick:
                    self._violate(f"{says} picks {pick} for {tokens} tokens, and a peer another")
                # A rank that tunes without some peers may rightly prefer its own favourite.
                alone = (fastest_for(op, tokens, [other]) for other in places)
                if pick not in (fastest, *(() if self._warm_up.like_stock else (None, *alone))):
                    self._violate(f"{says} picks {pick} for {tokens} tokens, not {fastest}")
            most = _timings_on_stock(op, place)
            if self._warm_up.like_stock and result["timings"] > most:
                self._violate(f"{says} made {result['timings']} timings, and stock {most}")


def _timings_on_stock(op: Op, place: int) -> int:
    lacking = set(script.buckets_up_to(op.tokens[0])) - set(script.buckets_up_to(op.cached[0]))
    return len(lacking) * len(at(op.tactics, place))


new_checker = GroupChecker
