"""A rank runs one control call at a time, and enters a collective only when its peers are ready.

Symptom: overlapping control calls hang, and so does a call that reaches only some ranks.
Cause: a pause ends in a vote and a resume in a barrier, and a rank enters them without knowing
whether its peers will. docs/protocol.md has the rules.
Still needed on vLLM 0.35.
"""

from __future__ import annotations

import functools
from enum import Enum

from rankstep.engines.vllm.eras import CORE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import by_agreement
from rankstep.engines.vllm.fixes.announce import ANNOUNCE
from rankstep.engines.vllm.fixes.local_repeat import LOCAL_REPEAT
from rankstep.engines.vllm.fixes.resume_guard import RESUME_GUARD
from rankstep.engines.vllm.fixes.sleep_guard import SLEEP_GUARD
from rankstep.engines.vllm.fixes.turns.messages import Message
from rankstep.engines.vllm.fixes.turns.sequencer import Sequencer
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore, Payload
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap

_RELIED_ON = (
    *SLEEP_GUARD.relies_on,
    f"{CORE}:EngineCore.is_sleeping",
    f"{CORE}:EngineCoreProc._handle_inputs_while_waiting",
    f"{CORE}:EngineCoreProc._invoke_utility_method",
    f"{CORE}:EngineCoreProc._notify_idle_state_callbacks",
    f"{CORE}:EngineCoreProc.checkpoint_prepare",
    f"{CORE}:EngineCoreProc.pause_generation",
)


def _through_sequencer(handle_client_request: Method) -> Method:
    def wrapper(self: EngineCore, request_type: Enum, request: Payload) -> object:
        state = state_of(self)
        if TAKE_TURNS.name not in state.agreed:
            return handle_client_request(self, request_type, request)
        upstream = functools.partial(handle_client_request, self, request_type)
        assert state.sequencer, "the loop reads its input through the other wrapper"
        state.sequencer.receive(Message.read(request_type.name, request, upstream))
        return None

    return wrapper


def _then_run_what_is_due(process_input_queue: Method) -> Method:
    def wrapper(self: EngineCore) -> object:
        state = state_of(self)
        if TAKE_TURNS.name not in state.agreed:
            return process_input_queue(self)
        if state.sequencer is None:
            state.sequencer = Sequencer(self)
        state.sequencer.between_steps(functools.partial(process_input_queue, self))
        return None

    return wrapper


TAKE_TURNS = by_agreement(
    Fix(
        name="take-turns",
        summary="control calls run one at a time, and wait until every rank has them",
        module=ENGINE_MODULE,
        wraps=(
            Wrap("DPEngineCoreProc", "_handle_client_request", _through_sequencer),
            Wrap("DPEngineCoreProc", "_process_input_queue", _then_run_what_is_due),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(ANNOUNCE.name, LOCAL_REPEAT.name, RESUME_GUARD.name, SLEEP_GUARD.name),
    )
)
