"""A rank's queue. What arrives behind a waiting call keeps its place."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rankstep.engines.vllm import messages
from rankstep.engines.vllm.group.turns import Message, Turns, Waiting
from rankstep.engines.vllm.messages import DIRECT, WAVE_OVERDUE, Kind, kind_of
from rankstep.engines.vllm.store import Store, nap_after
from rankstep.patching.ledger import say
from rankstep.patching.wrapping import overriding

if TYPE_CHECKING:
    from rankstep.engines.vllm.rank import Rank
    from rankstep.engines.vllm.upstream import Payload
    from rankstep.patching.fix import Method

_QUEUED_TYPES = ("ADD", "ABORT", "UTILITY")
_QUESTIONS = ("is_scheduler_paused", "is_sleeping", "is_inference_ready", "check_health_generate")
_ALL_MEMORY = ("weights", "kv_cache")
# After these, some rank's weights may not be fit for a forward.
_CHECKED_KINDS = (Kind.RPC, Kind.WAKE)
_PAUSE_FIRST = "pause all servers before you update their weights"
_PEERS_ARE_RUNNING = f"rankstep: requests are running on another server; {_PAUSE_FIRST}"


class Sequencer:
    """The queue of an engine's messages, which it runs between two steps."""

    def __init__(self, engine: Rank, store: Store) -> None:
        self._engine, self._core = engine, engine.core
        self._turns = Turns(engine, store)
        self._agenda, self.check = self._turns.agenda, self._turns.check
        self._queue: list[Message] = []
        self._turn: tuple[Message, Waiting] | None = None
        # A ticket that the agenda names, and whose call has not reached this rank yet.
        self._due = ""
        self._missed: set[str] = set()
        # Up to 0.20, a START_DP_WAVE that waits for the wake-up.
        self._kept_start: Message | None = None
        self._waiting_since = 0.0
        self._in_step = self._in_forward = False
        self.on_arrival: Callable[[Message], None] = lambda message: None

    def receive(self, upstream: Method, type: str, request: Payload) -> None:
        message = Message.read(upstream, type, request)
        self.on_arrival(message)
        if message.method == WAVE_OVERDUE:
            self._begin_overdue_wave(*request[3])
            return
        if message.method == messages.COORDINATOR_DIED:
            # The monitor then ends all ranks, and tells their front ends why.
            raise RuntimeError(messages.NO_COORDINATOR)
        if type == "START_DP_WAVE" and self._engine.is_asleep and not self._turns.votes:
            self._kept_start = message
            return
        # From 0.34 a request can arrive within a step, and would begin a wave there.
        is_too_late = (self._in_step and not self._in_forward) or self.check.is_attending
        # Without a vote, a paused rank can still be woken.
        message.is_direct = self._turns.votes and message.ticket.endswith(DIRECT)
        is_behind = self._queue or self._turn or is_too_late
        waits = type in _QUEUED_TYPES and (is_behind or (message.kind and not message.is_direct))
        # An abort may end the drain that a call waits for. vLLM also acts on each twice.
        if not waits or type == "ABORT":
            self._turns.run(message)
        if waits:
            message.placed = message.is_direct or message.ticket in self._missed
            self._queue.append(message)
            # vLLM's own switch, which keeps an idle loop from blocking on its input.
            self._core.process_input_queue_block = False

    def between_steps(self, read_input: Method) -> None:
        """Read the input and run what is due. When this returns, the engine may step."""
        core, self._in_step = self._core, False
        if self._in_forward and not core.step_counter:
            self._agenda.open(in_wave=False)
        read_input()
        core.process_input_queue_block = False
        while self._run_next() or self._hold_forward():
            read_input()
        core.process_input_queue_block = not (self._turn or self._queue)
        if not (core.process_input_queue_block or core.has_work()):
            self._nap()
        self._in_step, self._in_forward = True, self._engine.has_work

    def longest_wait(self) -> tuple[str, float]:
        """Return what this rank waits for by these rules, and for how long. Any thread may ask."""
        awaited = "a call that its peers were sent" if self._due else self._turns.meetings.awaited
        return awaited, time.monotonic() - self._waiting_since if awaited else 0.0

    def _run_next(self) -> bool:
        """Run the next message, or find out which that is.

        Return False if nothing more can run before the next step, or before more input comes.
        """
        core, agenda, check = self._core, self._agenda, self.check
        if self._kept_start and not self._engine.is_asleep:
            start, self._kept_start = self._kept_start, None
            self._turns.run(start)
        if self._turn and self._go_on(*self._turn):
            return True
        if self._due:
            self._await_due_call(self._due)
            return True
        head = self._queue[0] if self._queue and not self._turn else None
        if head and (head.placed or not (head.ticket or self._must_tell_peers(head))):
            if not check.lets_run(is_control_call=bool(head.kind)):
                return False
            self._waiting_since = time.monotonic()
            may_load = head.kind is not Kind.RPC or head.ticket or self._may_load_now()
            self._engine.calls.refusal = "" if may_load else _PEERS_ARE_RUNNING
            self._turn = self._queue.pop(0), self._turns.take(head)
            return True
        if not (agenda.is_open or self._engine.is_asleep or check.is_attending):
            # A peer is in a forward, so this rank need not wait for the coordinator's word.
            core.engines_running = True
            agenda.before_forward(core.step_counter, any(m.ticket for m in self._queue))
        if not agenda.is_open:
            return False
        has_requests = core.scheduler.has_unfinished_requests()
        if not head and (not self._engine.has_work or check.is_holding(has_requests)):
            return False
        own = (head.ticket or head.method) if head else ""
        chosen = agenda.next_call(own, core.step_counter, refuses=self._engine.is_shutting_down)
        # In a wave, the outcomes of an RPC with a ticket decide.
        is_decided_later = agenda.in_wave and "@" in chosen and kind_of(chosen) is Kind.RPC
        if kind_of(chosen) in _CHECKED_KINDS and not is_decided_later:
            check.make_due()
        self._due, self._waiting_since = chosen if "@" in chosen else "", time.monotonic()
        return bool(chosen or head)

    def _may_load_now(self) -> bool:
        """Unless its peers check before they step, a load would set this rank apart from them."""
        weights = self._engine.weights
        return not weights or self.check.is_due or weights.lacks_a_load

    def _must_tell_peers(self, call: Message) -> bool:
        """A call without a ticket takes a slot too, so that the peers check before they step.

        Within a wave it cannot. One of vLLM's own updates then waits for the wave's end.
        """
        engine = self._engine
        if call.kind not in _CHECKED_KINDS or self.check.is_due or not engine.weights:
            return False
        is_patient = time.monotonic() - call.arrived < engine.peer_timeout
        return self._agenda.is_open or (call.updates_weights and is_patient)

    def _hold_forward(self) -> bool:
        """Return True to keep control from vLLM's loop, which would step at once."""
        engine, check = self._engine, self.check
        if not (engine.weights and engine.has_work):
            return False
        if not check.is_due:
            if fault := engine.weights.fault:
                # The peers are in the forward already, where no repair could reach them.
                raise RuntimeError(f"rankstep: {fault[1]}; {_PAUSE_FIRST}: {fault[2]}")
            return False
        if not self._agenda.is_open:
            if may_step := check.decide(self._core.scheduler.has_unfinished_requests()):
                return False
            if may_step is False:
                self._agenda.open(in_wave=True)
                # No request can finish, so there is nothing to drain.
                if engine.is_shutting_down:
                    raise SystemExit
                return True
        self._nap()
        return True

    def _go_on(self, call: Message, steps: Waiting) -> bool:
        """Return whether the turn is over."""
        try:
            next(steps)
        except StopIteration:
            pass
        except Exception as error:
            # As on stock, a request that cannot be added ends the engine.
            if call.kind is None:
                raise
            say(f"{call.method} failed on rank {self._engine.rank}: {error}")
            if not call.answered:
                self._engine.refuse(call.request, error)
        else:
            self._serve_meanwhile(call)
            return False
        self._turn = None
        return True

    def _await_due_call(self, ticket: str) -> None:
        if call := next((message for message in self._queue if message.ticket == ticket), None):
            call.slot, call.is_refused = self._agenda.slot, self._agenda.is_refused
            # It passes other front ends' messages, but none of its own front end's.
            ahead = self._queue[: self._queue.index(call) + 1]
            for message in ahead:
                message.placed |= message.front_end == call.front_end
            self._queue[: len(ahead)] = sorted(ahead, key=lambda message: not message.placed)
        elif time.monotonic() - self._waiting_since < self._engine.peer_timeout:
            self._nap()
            return
        else:
            say(f"rank {self._engine.rank} goes on without a call that its peers were sent")
            self._missed.add(ticket)
            self._agenda.post_outcome(self._agenda.slot, "the call has not reached this rank")
        self._due = ""

    def _serve_meanwhile(self, waiting: Message) -> None:
        """The exceptions to the order, while a call waits for a drain or for other servers."""
        core, earlier = self._core, [waiting]
        for message in list(self._queue):
            if message.method in _QUESTIONS:
                self._queue.remove(message)
                self._answer_as_after(earlier, message)
            elif message.kind is Kind.RPC and message.ticket and message.placed:
                # The peers are in it, and cannot step before this rank has been too.
                self._queue.remove(message)
                self._turns.run(message)
            elif message.kind:
                earlier.append(message)
        drains = self._turns.stopping and core.scheduler.has_unfinished_requests()
        if drains and any(call.pauses and call.mode == "abort" for call in earlier[1:]):
            with self._turns.without_new_vote("abort"):
                core.pause_scheduler("abort", False)

    def _answer_as_after(self, calls: list[Message], question: Message) -> None:
        """Stock answers a health check during a pause, and reflects every call sent before it."""
        paused = self._core.is_scheduler_paused()
        released = set(_ALL_MEMORY if self._turns.releasing else ())
        released.update(self._core.model_executor.sleeping_tags)
        for call in calls:
            paused |= call.pauses
            if call.releases_memory:
                released = set(_ALL_MEMORY)
            elif call.kind is Kind.WAKE:
                tags = call.argument(0, None)
                released = {tag for tag in released if isinstance(tags, list) and tag not in tags}
            if call.kind in (Kind.RESUME, Kind.WAKE) and not released:
                paused = False
        asleep = paused or bool(released)
        with overriding(self._core, is_scheduler_paused=lambda: paused, is_sleeping=lambda: asleep):
            self._turns.run(question)

    def _begin_overdue_wave(self, wave: int) -> None:
        """As safe as a request to this rank. If a peer is dead, the forward fails, as on stock."""
        core = self._core
        if wave >= core.current_wave and not (core.engines_running or core.is_scheduler_paused()):
            self._turns.announce_wave()

    def _nap(self) -> None:
        self._engine.wait_for_input(nap_after(time.monotonic() - self._waiting_since))
