"""The vote for PARALLEL and BROADCAST ops. Their runners are local, so tuning alone is safe.

A rank that missed waits for each peer to miss too, or to abstain. Like stock, it waits for one that
is late, however late: on the device it could not.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rankstep.engines.trtllm.fixes.tuning.call import Call, Profile, best_of
from rankstep.engines.trtllm.fixes.tuning.deputy import current_stream
from rankstep.engines.trtllm.fixes.tuning.stage import Stage
from rankstep.patching.ledger import say
from rankstep.patching.settings import read_peer_timeout
from rankstep.tuning.peers import name_ranks
from rankstep.tuning.votes import RESULTS, CacheReport, Vote


def choose_shared(stage: Stage, call: Call) -> object:
    if call.hit:
        return call.answer()
    peers = stage.peers
    # Upstream would do this next, and it changes what is lacking.
    call.tuner.cache_pp_recv()
    vote, reports = _vote(stage, call)
    tables = (report.entries for report in reports.values())
    call.cache.update(best_of(tables, first_decides=call.root_decides))
    if len(reports) < len(peers.ranks) or None in peers.heard((vote, RESULTS)).values():
        _withdraw(stage, vote)
        call.take_all_tactics()
        return call.tune()
    team = {rank: report.lacking for rank, report in reports.items() if report.lacking is not None}
    _deal(stage, call, team)
    return _tune_in_team(stage, call, vote, list(team))


def _vote(stage: Stage, call: Call) -> tuple[Vote, dict[int, CacheReport]]:
    peers = stage.peers
    # A bare `autotune()` block has no meeting at its end, so a peer may have left it unheard.
    patience = math.inf if stage.in_warm_up else read_peer_timeout()
    with peers.progress.at(f"the vote on op {call.op}"):
        current_stream().synchronize()
        own = CacheReport(call.lacking(), call.entries(), () if call.afresh else call.looked_up)
        vote = stage.deputy.votes.cast((call.family, call.nested), own)
        reports = peers.wait(vote, peers.others, lambda _, seconds: seconds > patience)
    if missing := [rank for rank in peers.others if rank not in reports]:
        say(f"rank {peers.rank} tunes {call.op} alone: {name_ranks(missing)} has not answered")
    return vote, reports


def _withdraw(stage: Stage, vote: Vote) -> None:
    """Tell a rank that comes late not to count on this one."""
    stage.peers.post((vote, RESULTS), None)
    stage.peers.close((vote, RESULTS))


def _deal(stage: Stage, call: Call, team: dict[int, Sequence[Profile]]) -> None:
    """Split each profile's tactics among just the ranks that are about to tune it."""
    if call.root_decides:
        call.tunes_here = None if stage.peers.ranks[0] in team else True
        return
    for profile in filter(call.is_bucket, call.lacking()):
        tuners = [rank for rank, lacking in team.items() if profile in lacking]
        if len(tuners) < len(stage.peers.ranks):
            call.shares[profile] = tuners.index(stage.peers.rank), len(tuners)


def _tune_in_team(stage: Stage, call: Call, vote: Vote, team: list[int]) -> object:
    peers, tag, exchanged = stage.peers, (vote, RESULTS), False

    def exchange() -> None:
        nonlocal exchanged
        exchanged = True
        with peers.progress.at(f"the exchange of op {call.op}"):
            peers.post(tag, call.entries())
            results = {r: table for r, table in peers.wait(tag, team).items() if table is not None}
            peers.confirm(tag, list(results))
        call.cache.update(best_of(results.values(), first_decides=call.root_decides))

    call.in_place_of_sync = exchange
    try:
        return call.tune()
    finally:
        if not exchanged:
            _withdraw(stage, vote)
