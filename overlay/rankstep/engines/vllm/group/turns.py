"""What each message does on its rank when its turn has come."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rankstep.engines.vllm.fixes import ENGINE_MODULE
from rankstep.engines.vllm.group.agenda import Agenda
from rankstep.engines.vllm.group.meeting import ForwardCheck, Meetings, PeersMissing
from rankstep.engines.vllm.messages import SHARE_OUTCOME, Kind, kind_of, name_of_rpc
from rankstep.engines.vllm.store import Store, wait_until
from rankstep.engines.vllm.weight_guard import refuse_resume
from rankstep.engines.vllm.weights import RECEIVE, RELOAD, STARTS
from rankstep.engines.vllm.worker import WAIT_FOR_FORWARDS
from rankstep.patching.wrapping import overriding

if TYPE_CHECKING:
    from rankstep.engines.vllm.executor import Call
    from rankstep.engines.vllm.rank import Rank
    from rankstep.engines.vllm.upstream import Payload
    from rankstep.patching.fix import Method

# A wait that yields to the engine's loop, which goes on serving and stepping.
Waiting = Generator[None, None, None]
_TO_COORDINATOR = -1
# Up to 0.20 servers can be put to sleep in turn, so a lone sleep waits only this long.
_SLEEP_GRACE_SECONDS = 2.0


@dataclass(eq=False)
class Message:
    """What an engine has read: a request, an abort or a utility call."""

    type: str
    request: Payload
    upstream: Method
    # An abort does not say who sent it.
    front_end: int | None = None
    method: str = ""
    args: Sequence[object] = ()
    kind: Kind | None = None
    # Only a call that has gone to every rank has one.
    ticket: str = ""
    # Whether the group has given it its place in the order, and the slot of that place.
    placed: bool = False
    slot: str = ""
    # Whether the rank that gave it that place was shutting down.
    is_refused: bool = False
    is_direct: bool = False
    answered: bool = False
    arrived: float = field(default_factory=lambda: time.monotonic())

    @classmethod
    def read(cls, upstream: Method, type: str, request: Payload) -> Message:
        if type != "UTILITY":
            return cls(type, request, upstream, request[0].client_index if type == "ADD" else None)
        front_end, call_id, name, args = request
        method = name.partition("@")[0]
        as_on_stock, ticket = (front_end, call_id, method, args), name if name != method else ""
        return cls(type, as_on_stock, upstream, front_end, method, args, kind_of(method), ticket)

    @property
    def starts_update(self) -> bool:
        return self.method == "collective_rpc" and name_of_rpc(self.argument(0, "")) in STARTS

    @property
    def updates_weights(self) -> bool:
        is_rpc = self.method == "collective_rpc"
        return is_rpc and name_of_rpc(self.argument(0, "")) in (*STARTS, RECEIVE, RELOAD)

    @property
    def mode(self) -> object:
        default = "wait" if self.kind is Kind.PREPARE else "abort"
        return self.argument(1 if self.kind is Kind.SLEEP else 0, default)

    @property
    def pauses(self) -> bool:
        """False also where vLLM will refuse the arguments."""
        if self.kind is Kind.SLEEP and not isinstance(self.argument(0, 1), (int, float)):
            return False
        return self.kind in (Kind.PAUSE, Kind.SLEEP) and self.mode in ("abort", "wait", "keep")

    @property
    def releases_memory(self) -> bool:
        return self.kind is Kind.SLEEP and self.pauses and self.argument(0, 1) >= 1

    def argument(self, index: int, default: object) -> Any:
        return self.args[index] if index < len(self.args) else default


class Turns:
    """One rank's rules for control calls. docs/design.md gives their reasons."""

    def __init__(self, engine: Rank, store: Store) -> None:
        self._engine, self._core = engine, engine.core
        self._rank, self._size = engine.rank, engine.core.dp_group.size()
        self.agenda = Agenda(store, self._rank, self._size)
        self.meetings = Meetings(store, "meeting", self._rank, self._size)
        before_forward = Meetings(store, "forward", self._rank, self._size)
        self.check = ForwardCheck(before_forward, engine.weights, engine.peer_timeout)
        # From 0.21 a pause ends in a vote, and a resume in a barrier.
        self.votes = hasattr(engine.core, "pending_pause")
        # Up to 0.20: whether all ranks were sent a sleep, and have not met since.
        self._has_slept = False
        self._wake_error = ""
        self._direct_call: Call | None = None
        # Set by a pause that a resume must not overlap, and by one that ends in a sleep.
        self.stopping = self.releasing = False

    def take(self, message: Message) -> Waiting:
        kind = message.kind
        # A pause joins one that is under way, so that an abort can cut a long wait short.
        is_pause = kind in (Kind.PAUSE, Kind.SLEEP, Kind.PREPARE)
        if is_pause:
            waits = self._runs_kept_requests(message.mode)
        else:
            waits = message.starts_update if kind is Kind.RPC else kind is not None
        if waits:
            yield from self._stopped()
        if is_pause:
            yield from self._pause(message) if self.votes else self._pause_alone(message)
        elif kind is Kind.RESUME:
            yield from self._resume(message)
        elif kind is Kind.WAKE:
            yield from self._wake(message)
        else:
            self.run(message)

    def run(self, message: Message) -> None:
        """Hand it to vLLM, which also answers it."""
        engine, core = self._engine, self._core
        if message.type == "ADD":
            # vLLM announces a request from an old wave; up to 0.18 it does so even while paused.
            request, wave = message.request
            message.upstream((request, max(wave, core.current_wave)))
        elif message.type != "UTILITY":
            message.upstream(message.request)
        elif message.method == SHARE_OUTCOME:
            self._share_outcome(message.slot, self._direct_call)
        elif message.kind is Kind.RPC and message.is_refused:
            engine.refuse(message.request, "Server shutting down")
        else:
            is_shared_rpc = message.kind is Kind.RPC and bool(message.slot or message.is_direct)
            if is_shared_rpc:
                engine.calls.wait_for_device(WAIT_FOR_FORWARDS, non_block=True)
            # So that no later error, such as a lost store, answers it again.
            message.answered = True
            # SIGTERM reaches each rank at its own time, and an RPC must run on all or on none.
            is_agreed = is_shared_rpc and not message.is_direct
            accepts = {"_reject_utility_in_shutdown": lambda *_: False} if is_agreed else {}
            with overriding(core, **accepts):
                call = engine.run_call(message.upstream, message.request, is_shared=is_shared_rpc)
            if message.is_direct:
                self._direct_call = call
                self.check.make_due()
            elif is_shared_rpc:
                self._share_outcome(message.slot, call)
        # A paused scheduler does not count the requests that it holds back.
        if not core.engines_running and core.scheduler.has_unfinished_requests():
            self.announce_wave()

    def announce_wave(self) -> None:
        """Join the wave first. The rank then steps to its last all-reduce, whatever arrives."""
        self._core.engines_running = True
        outputs = sys.modules[ENGINE_MODULE].EngineCoreOutputs(start_wave=self._core.current_wave)
        self._core.output_queue.put_nowait((_TO_COORDINATOR, outputs))

    def without_new_vote(self, mode: object) -> contextlib.AbstractContextManager[None]:
        """A group that has voted to pause opens no vote for another pause."""
        core = self._core
        has_voted = self.votes and core.ignore_start_dp_wave and not core.pending_pause
        if has_voted and not self._runs_kept_requests(mode):
            return overriding(core, _pause_complete=lambda: not core.has_work())
        return contextlib.nullcontext()

    def _share_outcome(self, slot: str, call: Call | None) -> None:
        """A rank that has raised or loaded weights goes on only when all have ended the call.

        The others step at once, so in a wave the weights are checked only if there are none.
        """
        engine, outcomes = self._engine, dict[int, tuple[str, bool]]()
        waits = bool(call and (call.error or call.has_loaded or engine.calls.fault))
        self.agenda.post_outcome(slot, call.error if call else "", waits=waits)
        if not (call and waits):
            return

        def all_have_ended() -> bool:
            outcomes.update(self.agenda.read_outcomes(slot))
            absent = [str(rank) for rank in range(self._size) if rank not in outcomes]
            call.awaited = f"rank {', '.join(absent[:8])}" if call.error and absent else ""
            return not absent

        # A slow peer's call is no silence of the trainer's.
        call.has_returned = False
        wait_until(lambda: all_have_ended() or engine.is_shutting_down, None)
        # Requests that are drained must not run on weights that a peer may lack.
        drains = engine.is_shutting_down and engine.has_work and not call.error
        if drains and not wait_until(all_have_ended, engine.peer_timeout):
            raise SystemExit
        call.has_returned = True
        if all(waits for _, waits in outcomes.values()):
            self.check.make_due()
        failures = [(rank, error) for rank, (error, _) in outcomes.items() if error]
        if failures and not call.error:
            rank, error = failures[0]
            engine.calls.tear(call, (f"{call.method} has raised on rank {rank}", error))

    def _stopped(self) -> Waiting:
        # vLLM ends each pause in one of these callbacks.
        while self.stopping and self._core._idle_state_callbacks:
            yield
        self.stopping = self.releasing = False

    def _runs_kept_requests(self, mode: object) -> bool:
        """After keep, a wait runs the kept requests to their end, which takes every rank."""
        keeps = self._core.scheduler.pause_state.name == "PAUSED_ALL"
        return mode == "wait" and keeps and not self._engine.is_asleep

    def _pause_alone(self, call: Message) -> Waiting:
        """Up to 0.20."""
        self._has_slept |= call.releases_memory and bool(call.ticket)
        if call.releases_memory and not (call.ticket and self.agenda.in_wave):
            # Without a vote, an idle rank may yet be woken for a peer's last forwards.
            self._core.pause_scheduler(call.mode, False)
            if not self._core.engines_running and self._engine.has_work:
                self.announce_wave()
            self.stopping = True
            yield from self._stopped()
            seconds = self._engine.peer_timeout if call.ticket else _SLEEP_GRACE_SECONDS
            with contextlib.suppress(PeersMissing):
                yield from self.meetings.attend("sleep", call.ticket, seconds)
        self.run(call)
        # A resume may overlap a pause here, as on stock, but not the release of memory.
        self.stopping |= call.releases_memory
        self.releasing |= call.releases_memory

    def _pause(self, call: Message) -> Waiting:
        core = self._core
        was_pausing, has_voted = core.pending_pause, core.ignore_start_dp_wave
        is_refused = call.kind is Kind.SLEEP and self._engine.checkpoint_phase != "RUNNING"
        opens_vote = call.pauses and not is_refused and not was_pausing
        opens_vote &= not has_voted or self._runs_kept_requests(call.mode)
        may_never_end = call.mode == "wait" and self.check.is_due
        # With a ticket all ranks open the first vote. A second one depends on each rank's state.
        if meets := opens_vote and (has_voted or may_never_end or not call.ticket):
            faults, has_requests = yield from self._meet("pause", call)
            if call.mode == "wait" and faults and has_requests:
                raise RuntimeError("rankstep: no request can finish before the weight update has")
        elif has_voted and not was_pausing and call.mode == "wait":
            self.meetings.refuse(call.ticket, self._cannot("pause"))
        with self.without_new_vote(call.mode):
            self.run(call)
        self.stopping = True
        self.releasing |= call.releases_memory and not is_refused
        if core.pending_pause and not was_pausing and not meets:
            self.meetings.join("pause")
            self.meetings.move_on()

    def _resume(self, call: Message) -> Waiting:
        faults = yield from self._meet_for_barrier(call)
        weights = self._engine.weights
        refuse_resume(faults if faults is not None else [weights.fault if weights else None])
        with self._only_if_paused():
            self.run(call)

    def _wake(self, call: Message) -> Waiting:
        core = self._core
        if not self._resumes_together(call):
            with self._only_if_paused():
                self.run(call)
            return
        # Memory first and the barrier after: a rank that runs out of memory never reaches it.
        try:
            with overriding(core, resume_scheduler=lambda: None):
                result = core.wake_up(*call.args)
        except Exception as error:
            # The caller hears whichever rank answers first, so all tell it who and why.
            self._wake_error = f"wake_up has raised on rank {self._rank}: {error}"
            self.meetings.refuse(call.ticket, self._wake_error)
            raise
        self._wake_error = ""
        yield from self._meet_for_barrier(call)

        def resume_if_awake(*_: object) -> object:
            if not self._engine.is_asleep:
                core.resume_scheduler()
            return result

        with overriding(core, wake_up=resume_if_awake):
            self.run(call)

    def _only_if_paused(self) -> contextlib.AbstractContextManager[None]:
        """Up to 0.34 an idle rank takes any resume into the barrier, and a running one does not."""
        core = self._core
        # During a pause's vote, vLLM's own error is the answer.
        if not self.votes or core.pending_pause or core.ignore_start_dp_wave:
            return contextlib.nullcontext()
        return overriding(core, resume_scheduler=lambda: None)

    def _resumes_together(self, call: Message) -> bool:
        """Up to 0.20 there is no barrier, but no rank may step while a peer is still asleep."""
        return getattr(self._core, "ignore_start_dp_wave", self._has_slept and bool(call.ticket))

    def _meet_for_barrier(self, call: Message) -> Generator[None, None, list[Any] | None]:
        """Return the faults of all ranks' weights, if they have met."""
        if not self._resumes_together(call):
            return None
        if self._engine.is_asleep or self._engine.awaits_restore:
            self.meetings.refuse(call.ticket, self._cannot("resume"))
            return None
        faults, _ = yield from self._meet("resume", call)
        self._has_slept = False
        return faults

    def _meet(self, purpose: str, call: Message) -> Generator[None, None, tuple[list[Any], bool]]:
        engine, weights = self._engine, self._engine.weights
        has_requests = bool(getattr(self._core.scheduler, "running", ()))
        own = has_requests, weights.describe() if weights else None
        details = yield from self.meetings.attend(purpose, call.ticket, engine.peer_timeout, own)
        # A rank that was on its way to the vote already has brought none.
        details = [each for each in details if each]
        faults = weights.judge([each for _, each in details]) if weights else []
        if faults:
            self.check.make_due()
        return faults, any(has_requests for has_requests, _ in details)

    def _cannot(self, verb: str) -> str:
        reason = (
            f"rankstep: rank {self._rank} cannot {verb}, so no rank has. "
            "A sleep or a wake-up has failed on some ranks, or has been sent only to some"
        )
        return f"{reason}: {self._wake_error}" if self._wake_error else reason
