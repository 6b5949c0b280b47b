"""What each kind of control call does when its turn has come."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from rankstep.engines.vllm.fixes.agree import agreed
from rankstep.engines.vllm.fixes.announce import announce_if_due
from rankstep.engines.vllm.fixes.device_idle import DEVICE_IDLE, queue_wait_for_forwards
from rankstep.engines.vllm.fixes.fresh_replies import owes_replies
from rankstep.engines.vllm.fixes.queries import (
    awaits_restore,
    checkpoint_phase,
    is_asleep,
    pauses_by_vote,
    runs_kept_requests,
)
from rankstep.engines.vllm.fixes.turns.meeting import PeersMissing, Waiting
from rankstep.engines.vllm.fixes.turns.messages import Kind, Message
from rankstep.engines.vllm.fixes.turns.rank import EngineRank
from rankstep.engines.vllm.fixes.turns.update import STAGES, STARTS
from rankstep.engines.vllm.state import state_of

# Up to 0.20 servers can be put to sleep in turn, so a lone sleep waits only this long.
_SLEEP_GRACE_SECONDS = 2.0


def take_turn(rank: EngineRank, message: Message) -> Waiting:
    if message.kind is Kind.RPC:
        # A pause that is under way needs more forwards.
        if rank.guards_updates and message.rpc in STARTS:
            yield from rank.stopped()
        run_rpc(rank, message)
    elif message.kind is None:
        rank.run(message)
    else:
        # A pause joins one that is under way, so that an abort can cut a long wait short.
        if _STEPS[message.kind] is not _pause or runs_kept_requests(rank.engine, message.mode):
            yield from rank.stopped()
        yield from _STEPS[message.kind](rank, message)


def run_rpc(rank: EngineRank, call: Message) -> None:
    # Only where every peer is bound to launch its side of this rank's last forward.
    if call.ticket and (
        rank.holds or (not rank.will_step and agreed(rank.engine, DEVICE_IDLE.name))
    ):
        queue_wait_for_forwards(rank.engine)
    state = state_of(rank.engine)
    state.ticket, state.rpc_error = call.ticket, ""
    try:
        rank.run(call)
    finally:
        state.ticket = ""
    _conclude_rpc(rank, call, state.rpc_error)


def _conclude_rpc(rank: EngineRank, call: Message, error: str) -> None:
    """After a failure, this rank's next collective would pair with the one its peers are in."""
    is_stage, errors = rank.guards_updates and call.rpc in STAGES, {rank.engine.dp_rank: error}
    if is_shared := bool(rank.shares_outcomes and call.ticket and not call.missed):
        if not (error or is_stage):
            rank.outcomes.tell(call.ticket, "")
            return
        rank.awaits_outcomes = True
        errors = rank.outcomes.exchange(call.ticket, error)
        rank.outcomes.wait_until(lambda: not (error and owes_replies(rank.engine.model_executor)))
        rank.awaits_outcomes = False
    if is_stage:
        rank.update.is_common = is_shared
        rank.update.follow(call.rpc, errors)


def _pause(rank: EngineRank, call: Message) -> Waiting:
    engine = rank.engine
    if call.pauses and call.mode != "wait":
        rank.drains = False
    elif call.pauses and engine.scheduler.pause_state.name != "PAUSED_NEW":
        if rank.update.bars_forwards:
            raise RuntimeError("rankstep: no request can finish before the weight update has")
        rank.drains = True
    if not pauses_by_vote(engine):
        rank.has_slept |= call.releases_memory and bool(call.ticket)
        if call.releases_memory and not (call.ticket and rank.agenda.in_wave):
            yield from _stop_all_ranks(rank, call)
        rank.run(call)
        # A resume may overlap a pause here, as on stock, but not the release of memory.
        rank.stopping |= call.releases_memory
        rank.releasing |= call.releases_memory
        return
    was_pausing, voted = engine.pending_pause, engine.ignore_start_dp_wave
    refused = call.kind is Kind.SLEEP and checkpoint_phase(engine) != "RUNNING"
    opens_vote = call.pauses and not refused and not was_pausing
    opens_vote &= not voted or runs_kept_requests(engine, call.mode)
    # With a ticket all ranks open the first vote. A second one depends on each rank's state.
    if meets := opens_vote and (voted or not call.ticket):
        yield from rank.meetings.attend("pause", call.ticket, rank.peer_timeout)
    elif voted and not was_pausing and call.mode == "wait":
        rank.meetings.refuse(call.ticket, _cannot(rank, "pause"))
    rank.run(call)
    rank.stopping = True
    rank.releasing |= call.releases_memory and not refused
    if engine.pending_pause and not was_pausing and not meets:
        rank.meetings.promise("pause")


def _stop_all_ranks(rank: EngineRank, call: Message) -> Waiting:
    """Without a vote, an idle rank may yet be woken for a peer's last forwards."""
    rank.engine.pause_scheduler(call.mode, False)
    announce_if_due(rank.engine)
    rank.stopping = True
    yield from rank.stopped()
    seconds = rank.peer_timeout if call.ticket else _SLEEP_GRACE_SECONDS
    with contextlib.suppress(PeersMissing):
        yield from rank.meetings.attend("sleep", call.ticket, seconds)


def _resume(rank: EngineRank, call: Message) -> Waiting:
    if failure := rank.update.failure:
        raise RuntimeError(f"rankstep: the weights are half updated, because {': '.join(failure)}")
    yield from _meet_for_barrier(rank, call)
    rank.run(call)


def _wake(rank: EngineRank, call: Message) -> Waiting:
    engine = rank.engine
    if not _resumes_together(rank, call):
        rank.run(call)
        return
    # Memory first and the barrier after: a rank that runs out of memory never reaches it.
    try:
        with rank.overriding(resume_scheduler=lambda: None):
            result = engine.wake_up(*call.args)
    except Exception as error:
        # The caller hears whichever rank answers first, so all tell it the cause.
        rank.wake_error = str(error)
        rank.meetings.refuse(call.ticket, rank.wake_error)
        raise
    rank.wake_error = ""
    yield from _meet_for_barrier(rank, call)

    def resume_if_awake(*_: object) -> object:
        if not is_asleep(engine):
            engine.resume_scheduler()
        return result

    with rank.overriding(wake_up=resume_if_awake):
        rank.run(call)


def _resumes_together(rank: EngineRank, call: Message) -> bool:
    """Up to 0.20 there is no barrier, but no rank may step while a peer is still asleep."""
    return getattr(rank.engine, "ignore_start_dp_wave", rank.has_slept and bool(call.ticket))


def _meet_for_barrier(rank: EngineRank, call: Message) -> Waiting:
    engine = rank.engine
    if not _resumes_together(rank, call):
        return
    if is_asleep(engine) or awaits_restore(engine):
        rank.meetings.refuse(call.ticket, _cannot(rank, "resume"))
    else:
        yield from rank.meetings.attend("resume", call.ticket, rank.peer_timeout)
        rank.has_slept = False


def _run(rank: EngineRank, call: Message) -> Waiting:
    rank.run(call)
    yield from ()


def _cannot(rank: EngineRank, verb: str) -> str:
    return (
        f"rankstep: rank {rank.engine.dp_rank} cannot {verb}, so no rank has. "
        "A sleep or a wake-up has failed on some ranks, or has been sent only to some"
        + f": {rank.wake_error}"
        * bool(rank.wake_error)
    )


_STEPS: dict[Kind, Callable[[EngineRank, Message], Waiting]] = {
    Kind.PAUSE: _pause,
    Kind.SLEEP: _pause,
    Kind.PREPARE: _pause,
    Kind.RESUME: _resume,
    Kind.WAKE: _wake,
    Kind.MEMORY: _run,
}
