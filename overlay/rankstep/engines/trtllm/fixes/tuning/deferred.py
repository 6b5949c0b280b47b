"""PARALLEL and BROADCAST ops without a vote: each rank times its share and waits for nobody."""

from __future__ import annotations

from rankstep.engines.trtllm.fixes.tuning.call import Call, Profile
from rankstep.engines.trtllm.fixes.tuning.stage import Stage
from rankstep.engines.trtllm.upstream import Entries


def choose_deferred(stage: Stage, call: Call) -> object:
    if call.hit:
        return call.answer()
    call.tuner.cache_pp_recv()
    for profile in filter(call.is_bucket, call.lacking()):
        if stage.peers.rank not in _tuners(stage, profile):
            stage.peers.post(("share", profile), None)
            stage.deferred[profile] = call
    # A call holds its inputs, so it is kept only until the other shares are known to be in hand.
    stage.peers.poll()
    stage.deferred = {p: kept for p, kept in stage.deferred.items() if not _dealt(stage, kept, p)}
    return call.tune()


def finish_deferred(stage: Stage, tables: dict[int, Entries]) -> None:
    """Time all the tactics of each profile of which some share was never taken."""
    unfinished: dict[Call, list[Profile]] = {}
    for profile, call in stage.deferred.items():
        bystanders = [
            table for rank, table in tables.items() if rank not in _tuners(stage, profile)
        ]
        cached = any(key in table for table in bystanders for key in profile)
        if not cached and not _dealt(stage, call, profile):
            unfinished.setdefault(call, []).append(profile)
    stage.deferred = {}
    for call, profiles in unfinished.items():
        for profile in profiles:
            call.evict(profile)
        call.take_all_tactics()
        call.tune()


def _tuners(stage: Stage, profile: Profile) -> set[int]:
    return set(stage.peers.heard(("share", profile)))


def _dealt(stage: Stage, call: Call, profile: Profile) -> bool:
    needed = stage.peers.ranks[:1] if call.root_decides else stage.peers.ranks
    return _tuners(stage, profile).issuperset(needed)
