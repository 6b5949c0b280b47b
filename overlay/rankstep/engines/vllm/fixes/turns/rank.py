"""What a waiting message can do on its rank: reach upstream's handler, answer, meet the peers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from rankstep.engines.vllm.eras import ENGINE_MODULE
from rankstep.engines.vllm.fixes.agree import agreed
from rankstep.engines.vllm.fixes.announce import announce_if_due
from rankstep.engines.vllm.fixes.hold import HOLD
from rankstep.engines.vllm.fixes.turns.agenda import Agenda
from rankstep.engines.vllm.fixes.turns.meeting import Meetings, Waiting
from rankstep.engines.vllm.fixes.turns.messages import Message
from rankstep.engines.vllm.fixes.turns.store import Store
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
        # Set by a pause that a resume must not overlap.
        self.stopping = False
        # Whether that pause is a sleep, which ends in the release of the memory.
        self.releasing = False

    @property
    def will_step(self) -> bool:
        return bool(self.engine.engines_running or self.engine.scheduler.has_unfinished_requests())

    def run(self, message: Message) -> None:
        """Hand it to upstream, which also answers it."""
        if not message.answered:
            message.upstream(message.request)
            return
        # The peers run it too, and a second answer would break the front end.
        with contextlib.suppress(Exception):
            getattr(self.engine, message.method)(*message.args)
        announce_if_due(self.engine)

    def answer(self, call: Message, result: object) -> None:
        self._send(call, result=sys.modules[ENGINE_MODULE].UtilityResult(result))

    def refuse(self, call: Message, error: object) -> None:
        self._send(call, failure_message=f"Call to {call.method} method failed: {error}")

    def stopped(self) -> Waiting:
        # Upstream ends each pause in one of these callbacks.
        while self.stopping and self.engine._idle_state_callbacks:
            yield
        self.stopping = self.releasing = False

    @contextlib.contextmanager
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

    def _send(self, call: Message, **outcome: object) -> None:
        if not call.answered:
            call.answered = True
            vllm = sys.modules[ENGINE_MODULE]
            output = vllm.UtilityOutput(call.request[1], **outcome)
            outputs = vllm.EngineCoreOutputs(utility_output=output)
            self.engine.output_queue.put_nowait((call.front_end, outputs))
