"""The vote for PARALLEL and BROADCAST ops. Their runners are local, so tuning alone is safe.

Every rank reports on its cache, but only one that missed waits, and not for long: its peers may
never make this call, and be in a collective of the model that waits for it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from rankstep.engines.trtllm.fixes.tuning.call import Call, Profile, best_of
from rankstep.engines.trtllm.fixes.tuning.peers import name_ranks
from rankstep.engines.trtllm.fixes.tuning.stage import Stage
from rankstep.engines.trtllm.upstream import Entries
from rankstep.patching.ledger import say


class _CacheReport(NamedTuple):
    """What one rank has and lacks for a call."""

    # None from a rank that hit.
    lacking: list[Profile] | None
    entries: Entries


def choose_shared(stage: Stage, call: Call) -> object:
    peers = stage.peers
    news = call.looked_up not in stage.announced
    stage.announced.add(call.looked_up)
    if call.hit:
        # How often a nested call is made depends on timing, so its repeats are not counted.
        if news or not call.nested:
            vote = _next_vote(stage, call)
            peers.post(vote, _CacheReport(None, call.entries() if news else {}))
            peers.close(vote)
            peers.close((vote, "results"))
            peers.poll()
        return call.answer()
    # Upstream would do this next, and it changes what is lacking.
    call.tuner.cache_pp_recv()
    vote = _next_vote(stage, call)
    reports = _collect_reports(stage, call, vote)
    tables = (report.entries for report in reports.values())
    call.cache.update(best_of(tables, first_decides=call.root_decides))
    if len(reports) < len(peers.ranks) or None in peers.heard((vote, "results")).values():
        _withdraw(stage, vote)
        call.take_all_tactics()
        return call.tune()
    team = {rank: report.lacking for rank, report in reports.items() if report.lacking is not None}
    _deal(stage, call, team)
    return _tune_in_team(stage, call, vote, list(team))


def _next_vote(stage: Stage, call: Call) -> Hashable:
    series = call.family, call.nested
    stage.votes[series] += 1
    return series, stage.votes[series]


def _collect_reports(stage: Stage, call: Call, vote: Hashable) -> dict[int, _CacheReport]:
    peers = stage.peers

    def gives_up(missing: list[int], seconds: float) -> bool:
        if seconds > stage.vote_timeout:
            stage.vote_timeout /= 2
            say(
                f"rank {peers.rank} tunes {call.op} alone: {name_ranks(missing)} "
                f"did not call it within {seconds:.3g} s"
            )
            return True
        return any(map(peers.waits_elsewhere, missing))

    with peers.progress.at(f"the vote on op {call.op}"):
        peers.post(vote, _CacheReport(call.lacking(), call.entries()), waits=True)
        return peers.wait(vote, peers.others, gives_up)


def _withdraw(stage: Stage, vote: Hashable) -> None:
    """Tell a rank that comes late not to count on this one."""
    stage.peers.post((vote, "results"), None)
    stage.peers.close((vote, "results"))


def _deal(stage: Stage, call: Call, team: dict[int, list[Profile]]) -> None:
    """Split each profile's tactics among just the ranks that are about to tune it."""
    if call.root_decides:
        call.tunes_here = None if stage.peers.ranks[0] in team else True
        return
    for profile in filter(call.is_bucket, call.lacking()):
        tuners = [rank for rank, lacking in team.items() if profile in lacking]
        if len(tuners) < len(stage.peers.ranks):
            call.shares[profile] = tuners.index(stage.peers.rank), len(tuners)


def _tune_in_team(stage: Stage, call: Call, vote: Hashable, team: list[int]) -> object:
    peers, tag, exchanged = stage.peers, (vote, "results"), False

    def exchange() -> None:
        nonlocal exchanged
        exchanged = True
        with peers.progress.at(f"the exchange of op {call.op}"):
            peers.post(tag, call.entries(), waits=len(team) > 1)
            results = {r: table for r, table in peers.wait(tag, team).items() if table is not None}
            peers.confirm(tag, list(results))
        call.cache.update(best_of(results.values(), first_decides=call.root_decides))

    call.in_place_of_sync = exchange
    try:
        return call.tune()
    finally:
        if not exchanged:
            _withdraw(stage, vote)
