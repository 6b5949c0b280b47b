"""A rank's queue. What arrives behind a waiting call keeps its place."""

from __future__ import annotations

import time
from collections.abc import Callable

from rankstep.engines.vllm.fixes.queries import is_asleep, is_shutting_down
from rankstep.engines.vllm.fixes.turns.meeting import Waiting
from rankstep.engines.vllm.fixes.turns.messages import Kind, Message
from rankstep.engines.vllm.fixes.turns.rank import EngineRank
from rankstep.engines.vllm.fixes.turns.steps import run_rpc, take_turn
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.patching.ledger import say

_QUEUED_TYPES = ("ADD", "ABORT", "UTILITY")
_QUESTIONS = ("is_scheduler_paused", "is_sleeping", "is_inference_ready", "check_health_generate")
_ALL_MEMORY = ("weights", "kv_cache")
_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.0003, 0.02


class Sequencer:
    """The queue of an engine's messages, which it runs between two steps."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        self._rank = EngineRank(engine, self._give_up_on_store)
        self._agenda = self._rank.agenda
        self._queue: list[Message] = []
        self._turn: tuple[Message, Waiting] | None = None
        # A ticket that the agenda names, and whose call has not reached this rank yet.
        self._due: str | None = None
        self._missed: set[str] = set()
        self._waiting_since = 0.0
        self._in_step = self._in_forward = False

    def receive(self, message: Message) -> None:
        # From 0.34 a request can arrive within a step, and would begin a wave there.
        too_late = self._in_step and not self._in_forward
        behind = message.kind or self._queue or self._turn or too_late
        waits = behind and message.type in _QUEUED_TYPES
        # An abort may end the drain that a call waits for. Upstream also acts on each twice.
        if not waits or message.type == "ABORT":
            self._rank.run(message)
        if waits:
            message.placed = message.missed = message.ticket in self._missed
            self._queue.append(message)
            # Upstream's own switch, which keeps an idle loop from blocking on its input.
            self._engine.process_input_queue_block = False

    def between_steps(self, read_input: Callable[[], None]) -> None:
        """Read the input and run what is due. When this returns, the engine may step."""
        engine, self._in_step = self._engine, False
        if self._in_forward and not engine.step_counter and self._rank.holds:
            self._agenda.open(in_wave=False)
        read_input()
        engine.process_input_queue_block = False
        while self._advance() or self._sit_out_update():
            read_input()
        engine.process_input_queue_block = not (self._turn or self._queue)
        if not (engine.process_input_queue_block or engine.has_work()):
            self._nap()
        self._in_step, self._in_forward = True, self._rank.will_step

    def longest_wait(self) -> tuple[str, float]:
        """What this rank waits for by rankstep's rules, and since when. Any thread may ask."""
        now, asked = time.monotonic(), self._rank.store.asking_since
        if asked and now - asked > 1:
            return "rank 0's store", now - asked
        awaited = "a call that its peers were sent" if self._due else self._rank.meetings.awaited
        return awaited, (now - self._waiting_since) * bool(awaited)

    @property
    def bars_forwards(self) -> bool:
        return self._rank.update.bars_forwards

    def why_halted(self) -> tuple[str, str] | None:
        """Why no request can be served until a further call comes. Any thread may ask."""
        rank = self._rank
        if rank.awaits_outcomes:
            return None
        if failure := rank.update.failure:
            return f"the weights are half updated, because {failure[0]}", failure[1]
        never_came = "a weight update was started, and finish_weight_update has not come"
        is_paused = self._engine.scheduler.pause_state.name != "UNPAUSED"
        return (never_came, "") if rank.is_halted and not is_paused else None

    def _sit_out_update(self) -> bool:
        """Upstream's loop would step as soon as it had control."""
        if not (self._rank.is_halted and self._engine.has_work()):
            return False
        # No request can finish, so there is nothing to drain.
        if is_shutting_down(self._engine):
            raise SystemExit
        self._nap()
        return True

    def _advance(self) -> bool:
        """Do one thing. False if nothing more can be done before the next step."""
        rank, agenda = self._rank, self._agenda
        if self._turn and self._go_on(*self._turn):
            return True
        if self._due:
            self._await_due_call(self._due)
            return True
        head = self._queue[0] if self._queue and not self._turn else None
        if head and not head.needs_place:
            self._waiting_since = time.monotonic()
            self._turn = self._queue.pop(0), take_turn(rank, head)
            return True
        if not agenda.is_open and not is_asleep(self._engine):
            # A peer is in a forward, so this rank need not wait for the coordinator's word.
            self._engine.engines_running = True
            agenda.before_forward(self._engine.step_counter, any(m.ticket for m in self._queue))
        if not agenda.is_open or not (head or (rank.holds and rank.will_step)):
            return False
        self._due = agenda.next_ticket(head.ticket if head else None, self._engine.step_counter)
        self._waiting_since = time.monotonic()
        return bool(self._due or head)

    def _go_on(self, call: Message, steps: Waiting) -> bool:
        """Whether the turn is over."""
        try:
            next(steps)
        except StopIteration:
            pass
        except Exception as error:
            # As on stock, a request that cannot be added ends the engine.
            if call.kind is None:
                raise
            say(f"{call.method} failed on rank {self._engine.dp_rank}: {error}")
            self._rank.refuse(call, error)
        else:
            self._serve_meanwhile(call)
            return False
        self._turn = None
        return True

    def _await_due_call(self, ticket: str) -> None:
        if call := next((message for message in self._queue if message.ticket == ticket), None):
            # It passes other front ends' messages, but none of its own front end's.
            ahead = self._queue[: self._queue.index(call) + 1]
            for message in ahead:
                message.placed |= message.front_end == call.front_end
            self._queue[: len(ahead)] = sorted(ahead, key=lambda message: not message.placed)
        elif time.monotonic() - self._waiting_since < self._rank.peer_timeout:
            self._nap()
            return
        else:
            say(f"rank {self._engine.dp_rank} goes on without a call that its peers were sent")
            self._missed.add(ticket)
            if self._rank.shares_outcomes:
                self._rank.outcomes.tell(ticket, "the call has not reached this rank")
        self._due = None

    def _serve_meanwhile(self, waiting: Message) -> None:
        """The exceptions to the order, while a call waits for a drain or for other servers."""
        engine, earlier = self._engine, [waiting]
        for message in list(self._queue):
            if message.method in _QUESTIONS:
                self._queue.remove(message)
                self._answer_as_after(earlier, message)
            elif message.kind is Kind.RPC and message.ticket and message.placed:
                # The peers are in it, and cannot step before this rank has been too.
                self._queue.remove(message)
                run_rpc(self._rank, message)
            elif message.kind:
                earlier.append(message)
        drains = self._rank.stopping and engine.scheduler.has_unfinished_requests()
        if drains and any(call.pauses and call.mode == "abort" for call in earlier[1:]):
            engine.pause_scheduler("abort", False)

    def _answer_as_after(self, calls: list[Message], question: Message) -> None:
        """Stock answers a health check during a pause, and reflects every call sent before it."""
        paused = self._engine.is_scheduler_paused()
        released = set(self._engine.model_executor.sleeping_tags)
        released.update(_ALL_MEMORY * self._rank.releasing)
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
        with self._rank.overriding(is_scheduler_paused=lambda: paused, is_sleeping=lambda: asleep):
            self._rank.run(question)

    def _give_up_on_store(self) -> None:
        reason = (
            f"rank 0's store has not answered rank {self._engine.dp_rank} for "
            f"{self._rank.peer_timeout:g} s (RANKSTEP_PEER_TIMEOUT)"
        )
        say(reason)
        for call in (*(self._turn or ())[:1], *self._queue):
            if call.kind:
                self._rank.refuse(call, f"rankstep: {reason}. The call may still run when it does")

    def _nap(self) -> None:
        waited = time.monotonic() - self._waiting_since
        time.sleep(min(max(waited / 4, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))
