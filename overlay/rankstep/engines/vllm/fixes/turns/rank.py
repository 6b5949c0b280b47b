"""What a waiting message can do on its rank: reach upstream's handler, answer, meet the peers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

from rankstep.engines.vllm.eras import ENGINE_MODULE
from rankstep.engines.vllm.fixes.agree import agreed
from rankstep.engines.vllm.fixes.announce import announce_if_due
from rankstep.engines.vllm.fixes.hold import HOLD
from rankstep.engines.vllm.fixes.queries import is_shutting_down
from rankstep.engines.vllm.fixes.share_failures import SHARE_FAILURES
from rankstep.engines.vllm.fixes.turns.agenda import Agenda
from rankstep.engines.vllm.fixes.turns.meeting import Meetings, Waiting
from rankstep.engines.vllm.fixes.turns.messages import Message
from rankstep.engines.vllm.fixes.turns.outcomes import Outcomes
from rankstep.engines.vllm.fixes.turns.store import Store
from rankstep.engines.vllm.fixes.turns.update import WeightUpdate
from rankstep.engines.vllm.fixes.whole_updates import WHOLE_UPDATES
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.patching.settings import read_peer_timeout


class EngineRank:
    """One engine, with its links to the group."""

    def __init__(self, engine: EngineCore, on_silence: Callable[[], None]) -> None:
        self.engine = engine
        self.peer_timeout = read_peer_timeout()
        self.holds = agreed(engine, HOLD.name)
        self.store = store = Store(engine.dp_store, self.peer_timeout, on_silence)
        self.agenda = Agenda(store, engine.dp_rank, engine.dp_group.size())
        self.meetings = Meetings(store, engine.dp_rank, engine.dp_group.size())
        # Without `hold` a peer may be in a forward, where it waits for this rank.
        self.shares_outcomes = self.holds and agreed(engine, SHARE_FAILURES.name)
        self.guards_updates = agreed(engine, WHOLE_UPDATES.name)
        size, ends = engine.dp_group.size(), functools.partial(is_shutting_down, engine)
        self.outcomes, self.update = Outcomes(store, engine.dp_rank, size, ends), WeightUpdate()
        self.awaits_outcomes = False
        # Up to 0.20: whether all ranks were sent a sleep, and have not met since.
        self.has_slept = False
        # Whether the last pause lets requests finish.
        self.drains = False
        # Why the last wake-up failed on this rank, if it did.
        self.wake_error = ""
        # Set by a pause that a resume must not overlap.
        self.stopping = False
        # Whether that pause is a sleep, which ends in the release of the memory.
        self.releasing = False

    @property
    def will_step(self) -> bool:
        has_work = self.engine.engines_running or self.engine.scheduler.has_unfinished_requests()
        return bool(has_work) and not self.is_halted

    @property
    def is_halted(self) -> bool:
        """A rank that is paused and drains nothing may have to step to its vote."""
        may_serve = self.drains or self.engine.scheduler.pause_state.name == "UNPAUSED"
        return self.update.bars_forwards and may_serve and self.agenda.is_open

    def run(self, message: Message) -> None:
        """Hand it to upstream, which also answers it."""
        if not message.answered:
            # So that no later error, such as a lost store, answers it again. An abort runs twice.
            message.answered = message.type == "UTILITY"
            message.upstream(message.request)
            return
        # The peers run it too, and a second answer would break the front end.
        with contextlib.suppress(Exception):
            getattr(self.engine, message.method)(*message.args)
        announce_if_due(self.engine)

    def refuse(self, call: Message, error: object) -> None:
        if not call.answered:
            call.answered = True
            vllm, message = (
                sys.modules[ENGINE_MODULE],
                f"Call to {call.method} method failed: {error}",
            )
            output = vllm.UtilityOutput(call.request[1], failure_message=message)
            outputs = vllm.EngineCoreOutputs(utility_output=output)
            self.engine.output_queue.put_nowait((call.front_end, outputs))

    def stopped(self) -> Waiting:
        # Upstream ends each pause in one of these callbacks.
        while self.stopping and self.engine._idle_state_callbacks:
            yield
        self.stopping = self.releasing = False

    @contextlib.contextmanager
    def overriding(self, **methods: Callable[..., object]) -> Iterator[None]:
        # The recorder's wrappers are on the instance too.
        before = {name: vars(self.engine)[name] for name in methods if name in vars(self.engine)}
        vars(self.engine).update(methods)
        try:
            yield
        finally:
            for name in methods:
                delattr(self.engine, name)
            vars(self.engine).update(before)
