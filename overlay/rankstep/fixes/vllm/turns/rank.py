"""What a control call can do on its rank: wait, meet the peers, and reach upstream's handler.

A wait is a generator. It yields to the busy loop, which goes on serving and stepping, and a tick
in the engine's own input queue brings it back. So all of this runs on the loop's thread.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rankstep.fixes.vllm.agree import agreed
from rankstep.fixes.vllm.eras import ENGINE_MODULE
from rankstep.fixes.vllm.fast_pause import FAST_PAUSE
from rankstep.fixes.vllm.turns.calls import Call
from rankstep.fixes.vllm.turns.linger import BUSY_SECONDS, STEPS_WITH_A_WAIT, linger
from rankstep.fixes.vllm.turns.meeting import Meeting
from rankstep.patching.settings import read_peer_timeout

TICK = "rankstep_tick"
_FAILURE_KEY = "rankstep/failure"
_FIRST_POLL_SECONDS = 0.0003
_LONGEST_POLL_SECONDS = 0.02

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]


class Overtaken(Exception):
    """An earlier call has arrived. This one has changed nothing, and starts again later."""


class PeersMissing(Exception):
    pass


class Rank:
    def __init__(self, engine: Any, utility_type: Any, upstream: Callable[[Any], Any]) -> None:
        self.engine = engine
        self.size: int = engine.dp_group.size()
        self.upstream = upstream
        self.peer_timeout = read_peer_timeout()
        # Whether `hold` has stopped a scheduler that its users take to be running.
        self.held = False
        self.is_overtaken: Callable[[], bool] = lambda: False
        self._tick = (utility_type, (0, 0, TICK, ()))
        self._timer: threading.Timer | None = None
        self._stopping = False
        self._meetings_without_ticket = 0
        self._spent_keys: list[str] = []
        self._dead_keys: list[str] = []

    def run(self, call: Call) -> None:
        """Hand the call to upstream, which also answers it."""
        self.upstream((call.front_end, call.id, call.method, call.args))

    def answer(self, call: Call, result: Any) -> None:
        self._send(call, result=sys.modules[ENGINE_MODULE].UtilityResult(result))

    def refuse(self, call: Call, error: Exception) -> None:
        self._send(call, failure_message=f"Call to {call.method} method failed: {error}")

    def share_failure(self, call: Call, error: Exception) -> None:
        self.engine.dp_store.set(_FAILURE_KEY, f"{call.ticket} {error}")

    def shared_failure(self, call: Call) -> str | None:
        store = self.engine.dp_store
        if not store.check([_FAILURE_KEY]):
            return None
        ticket, _, message = bytes(store.get(_FAILURE_KEY)).decode().partition(" ")
        return message if ticket == call.ticket else None

    def expect_stop(self) -> None:
        """Note that the rank has been told to stop, so that `stopped` waits until it has."""

        def on_idle(_: Any) -> None:
            self._stopping = False
            self.engine.input_queue.put_nowait(self._tick)

        if self.engine.has_work() and not self._stopping:
            self._stopping = True
            # Upstream takes these from the end, so its own pauses finish first.
            self.engine._idle_state_callbacks.insert(0, on_idle)

    def stopped(self, *, may_yield_turn: bool = False) -> Waiting[None]:
        while self._stopping:
            yield
            if may_yield_turn and self.is_overtaken():
                raise Overtaken

    def wave_over(self) -> Waiting[None]:
        """Sooner than `stopped` where a KV transfer keeps the loop busy without a forward."""
        while self.engine.engines_running:
            self._tick_in(_FIRST_POLL_SECONDS)
            yield

    def meet_at_ticket(self, call: Call, flag: bool = False) -> Waiting[int]:
        """Wait until this call is every rank's next. Returns how many raised the flag."""
        meeting = self._enter(call.ticket, flag)
        # A rank that gets the call too late must not wait for it, let alone run it.
        yield from self._attend(meeting, self.peer_timeout, call_off=True)
        return meeting.flags

    def meet_again(self, call: Call, stage: str, flag: bool = False) -> Waiting[int]:
        """Every rank is inside the call, so none may leave."""
        meeting = self._enter(f"{call.ticket}/{stage}", flag)
        yield from self._attend(meeting, None)
        return meeting.flags

    def meet_without_ticket(self, purpose: str, seconds: float | None = None) -> Waiting[None]:
        """Wait until every rank has some call with this purpose."""
        meeting = self._enter(f"{purpose}-{self._meetings_without_ticket}", False)
        yield from self._attend(meeting, seconds or self.peer_timeout)
        self._meetings_without_ticket += 1

    def promise_to_meet(self, purpose: str) -> None:
        """For a rank that is on its way to the collective already."""
        self._spent_keys.append(
            self._enter(f"{purpose}-{self._meetings_without_ticket}", False).key
        )
        self._meetings_without_ticket += 1

    @contextmanager
    def overriding(self, **methods: Callable[[], object]) -> Iterator[None]:
        # The recorder's wrappers are on the instance too.
        before = {name: vars(self.engine)[name] for name in methods if name in vars(self.engine)}
        vars(self.engine).update(methods)
        try:
            yield
        finally:
            for name in methods:
                delattr(self.engine, name)
            vars(self.engine).update(before)

    def _enter(self, name: str, flag: bool) -> Meeting:
        return Meeting(self.engine.dp_store, self.engine.dp_rank, self.size, name, flag)

    def _attend(
        self, meeting: Meeting, seconds: float | None, *, call_off: bool = False
    ) -> Waiting[None]:
        began, looked_around = time.monotonic(), False
        # Now, because rank 0 mostly gets a call first and would only wait.
        while self._dead_keys:
            self.engine.dp_store.delete_key(self._dead_keys.pop())
        lingers = STEPS_WITH_A_WAIT * agreed(self.engine, FAST_PAUSE.name)
        while not meeting.full:
            if (lingers := lingers - 1) >= 0 and linger(meeting.look, BUSY_SECONDS):
                break
            waited = time.monotonic() - began
            if seconds is not None:
                if meeting.called_off or waited > seconds:
                    absent = meeting.absentees() if waited > seconds or looked_around else []
                    if meeting.leave(call_off=call_off and not meeting.called_off):
                        raise PeersMissing(_explain(absent, seconds))
                    break
                if self.is_overtaken():
                    if meeting.leave():
                        raise Overtaken
                    break
                # Peers that give up a moment earlier are gone by the end, and were not missing.
                if waited > seconds / 2 and not looked_around:
                    meeting.absentees()
                    looked_around = True
            self._tick_in(min(max(waited / 2, _FIRST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
            yield
            meeting.look()
        # Every rank has come here, so none still looks at an earlier meeting.
        self._dead_keys = self._spent_keys if self.engine.dp_rank == 0 else []
        self._spent_keys = [meeting.key]

    def _tick_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = threading.Timer(seconds, self.engine.input_queue.put_nowait, [self._tick])
        self._timer.daemon = True
        self._timer.start()

    def _send(self, call: Call, **outcome: Any) -> None:
        vllm = sys.modules[ENGINE_MODULE]
        outputs = vllm.EngineCoreOutputs(utility_output=vllm.UtilityOutput(call.id, **outcome))
        self.engine.output_queue.put_nowait((call.front_end, outputs))


def _explain(absent: list[int], seconds: float) -> str:
    who = f"rank {', '.join(map(str, absent))}" if absent else "a rank"
    return (
        f"rankstep: {who} did not take up this call within {seconds:g} s "
        "(RANKSTEP_PEER_TIMEOUT), so no rank has paused or resumed for it. "
        "Send it to all servers at once, not in turn"
    )
