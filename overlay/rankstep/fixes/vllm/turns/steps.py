"""What each kind of control call does when its turn has come."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from rankstep.fixes.vllm.agree import agreed
from rankstep.fixes.vllm.announce import announce_if_due
from rankstep.fixes.vllm.device_idle import DEVICE_IDLE, wait_for_device
from rankstep.fixes.vllm.engine_state import (
    awaits_restore,
    checkpoint_phase,
    is_asleep,
    pauses_by_vote,
    thaws,
)
from rankstep.fixes.vllm.turns.calls import Call, Kind
from rankstep.fixes.vllm.turns.hold import HOLD, run_held
from rankstep.fixes.vllm.turns.rank import PeersMissing, Rank, Waiting

# Up to 0.20 servers can be put to sleep in turn, so a lone sleep waits only this long.
_SLEEP_GRACE_SECONDS = 2.0


def take_turn(rank: Rank, call: Call) -> Waiting[None]:
    # Pauses share their turn, so that an abort can cut a long wait short.
    if call.kind is not Kind.PAUSE or thaws(rank.engine, call.mode):
        yield from rank.stopped(may_yield_turn=True)
    yield from _STEPS[call.kind](rank, call)


def _pause(rank: Rank, call: Call) -> Waiting[None]:
    engine = rank.engine
    yield from _all_or_none(rank, call, "pause", _opens_vote(engine, call))
    if call.releases_memory and not pauses_by_vote(engine):
        yield from _stop_all_ranks(rank, call)
    rank.run(call)
    # A lone pause without a vote ends only when the peers run out of work: nothing waits for it.
    if call.pauses and (call.ticket or pauses_by_vote(engine)):
        rank.expect_stop()
    if call.kind is Kind.SLEEP:
        yield from rank.stopped()


def _stop_all_ranks(rank: Rank, call: Call) -> Waiting[None]:
    """Without a vote, an idle rank may yet be woken for a peer's last forwards."""
    rank.engine.pause_scheduler(call.mode, False)
    announce_if_due(rank.engine)
    rank.expect_stop()
    yield from rank.stopped()
    if call.ticket:
        yield from rank.meet_again(call, "stopped")
    else:
        with contextlib.suppress(PeersMissing):
            yield from rank.meet_without_ticket("sleep", _SLEEP_GRACE_SECONDS)


def _prepare_checkpoint(rank: Rank, call: Call) -> Waiting[None]:
    # It returns before its vote, so calling servers in turn works, and it must not wait.
    if call.ticket:
        yield from rank.meet_at_ticket(call)
    rank.run(call)
    if getattr(rank.engine, "pending_pause", False):
        rank.expect_stop()
        if not call.ticket:
            rank.promise_to_meet("pause")


def _resume(rank: Rank, call: Call) -> Waiting[None]:
    yield from _all_or_none(rank, call, "resume", _enters_barrier(rank.engine))
    rank.run(call)


def _wake(rank: Rank, call: Call) -> Waiting[None]:
    engine = rank.engine
    if call.ticket:
        yield from rank.meet_at_ticket(call)
    if not pauses_by_vote(engine):
        rank.run(call)
        return
    # Memory first and the barrier after: a rank that runs out of memory never reaches it.
    try:
        with rank.overriding(resume_scheduler=lambda: None):
            result = engine.wake_up(*call.args)
    except Exception as error:
        if call.ticket:
            rank.share_failure(call, error)
            yield from rank.meet_again(call, "awake", flag=False)
        raise
    resumes = _enters_barrier(engine)
    if call.ticket:
        ready = yield from rank.meet_again(call, "awake", resumes)
        # The caller hears whichever rank answers first, so all tell it the cause.
        if ready < rank.size and (failure := rank.shared_failure(call)):
            raise RuntimeError(failure)
        _demand_all_or_none(rank, ready, "resume")
    elif resumes:
        yield from rank.meet_without_ticket("resume")
    if resumes:
        engine.resume_scheduler()
    rank.answer(call, result)


def _rpc(rank: Rank, call: Call) -> Waiting[None]:
    engine = rank.engine
    if not call.ticket:
        rank.run(call)
    elif not (yield from rank.meet_at_ticket(call, flag=not engine.is_scheduler_paused())):
        # Up to 0.20 a paused rank may have joined a peer's last wave since its own pause.
        if agreed(engine, DEVICE_IDLE.name):
            wait_for_device(engine)
        rank.run(call)
    elif agreed(engine, HOLD.name):
        yield from run_held(rank, call)
    else:
        rank.run(call)


def _other(rank: Rank, call: Call) -> Waiting[None]:
    if call.ticket:
        yield from rank.meet_at_ticket(call)
    rank.run(call)


def _all_or_none(rank: Rank, call: Call, purpose: str, is_collective: bool) -> Waiting[None]:
    if call.ticket:
        _demand_all_or_none(rank, (yield from rank.meet_at_ticket(call, is_collective)), purpose)
    elif is_collective:
        yield from rank.meet_without_ticket(purpose)


def _demand_all_or_none(rank: Rank, ready: int, purpose: str) -> None:
    if 0 < ready < rank.size:
        raise RuntimeError(
            f"rankstep: only {ready} of {rank.size} ranks can {purpose}, so none has. "
            "A sleep or a wake-up has failed on some, or has been sent only to some"
        )


def _opens_vote(engine: Any, call: Call) -> bool:
    refused = call.kind is Kind.SLEEP and checkpoint_phase(engine) != "RUNNING"
    if not (pauses_by_vote(engine) and call.pauses) or refused:
        return False
    return not (engine.pending_pause or engine.ignore_start_dp_wave) or thaws(engine, call.mode)


def _enters_barrier(engine: Any) -> bool:
    voted = getattr(engine, "ignore_start_dp_wave", False)
    return voted and not is_asleep(engine) and not awaits_restore(engine)


_STEPS: dict[Kind, Callable[[Rank, Call], Waiting[None]]] = {
    Kind.PAUSE: _pause,
    Kind.SLEEP: _pause,
    Kind.PREPARE: _prepare_checkpoint,
    Kind.RESUME: _resume,
    Kind.WAKE: _wake,
    Kind.RPC: _rpc,
    Kind.OTHER: _other,
}
