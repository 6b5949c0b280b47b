"""The vote for ops whose runners communicate. All ranks must time the same profiles, or none.

They meet in the op's own collective anyway, so here a rank that has hit waits too.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from rankstep.engines.trtllm.fixes.tuning.call import Call, Profile, best_of
from rankstep.engines.trtllm.fixes.tuning.stage import Stage
from rankstep.engines.trtllm.upstream import Entries, Entry, Shapes
from rankstep.tuning.peers import OP, RanksDiverged

# Entries by shapes and the runner's place in the list, because a key may hold the rank.
_Table = dict[tuple[Shapes, int], Entry]


class _Lookup(NamedTuple):
    """What a rank brings to the meeting for a call."""

    hit: bool
    entries: Entries
    table: _Table


def choose_in_lockstep(stage: Stage, call: Call) -> object:
    peers, subject, hit = stage.peers, OP + call.op, call.hit
    sizes = call.op, _shapes(call.looked_up)
    # Under the lock, since the deputy may be declining this very meeting.
    with peers.lock:
        is_unmet = hit and sizes in stage.deputy.unmet
    entries = {key: call.cache[key] for key in call.looked_up if key in call.cache}
    lookup = _Lookup(hit, entries, _table(call, [call.looked_up]))
    reports = {} if is_unmet else peers.meet(subject, lookup, optional=hit)
    if not reports:
        stage.deputy.unmet.add(sizes)
    if all(report.hit for report in reports.values()):
        _adopt(call, [call.looked_up], (report.table for report in reports.values()))
        return call.answer()
    # Upstream would do this next, and it changes what is lacking.
    call.tuner.cache_pp_recv()
    own = list(map(_shapes, call.profiles)), set(map(_shapes, call.lacking()))
    lists = peers.meet(f"the profiles of {subject}", own)
    lacking = set().union(*(its_lacking for _, its_lacking in lists.values()))
    to_time = {rank: [s for s in shapes if s in lacking] for rank, (shapes, _) in lists.items()}
    # Lists of one length are timed side by side, as on stock, even if their sizes differ.
    if len({len(shapes) for shapes in to_time.values()}) > 1:
        raise RanksDiverged(_describe_lists(call.op, to_time))
    for profile in call.profiles:
        if _shapes(profile) in lacking:
            call.evict(profile)

    def exchange() -> None:
        tables = peers.meet(f"the results of {subject}", _table(call, call.profiles))
        _adopt(call, call.profiles, tables.values())

    call.in_place_of_sync = exchange
    peers.progress.failures.clear()
    return call.tune()


def _shapes(profile: Profile) -> Shapes:
    return profile[0][3]


def _table(call: Call, profiles: list[Profile]) -> _Table:
    return {
        (_shapes(profile), runner): call.cache[key]
        for profile in profiles
        for runner, key in enumerate(profile)
        if key in call.cache
    }


def _adopt(call: Call, profiles: list[Profile], tables: Iterable[_Table]) -> None:
    best = best_of(tables)
    for profile in profiles:
        for runner, key in enumerate(profile):
            if entry := best.get((_shapes(profile), runner)):
                call.cache[key] = entry


def _describe_lists(op: str, to_time: dict[int, list[Shapes]]) -> str:
    common = set.intersection(*map(set, to_time.values()))
    lists = "; ".join(
        f"rank {rank} has {len(shapes)}"
        + "".join(f", with {odd}" for odd in [s for s in shapes if s not in common][:2])
        for rank, shapes in to_time.items()
    )
    return (
        f"op {op} communicates, but the ranks' profile lists differ: {lists}. "
        "Give all ranks the same number of warm-up tokens."
    )
