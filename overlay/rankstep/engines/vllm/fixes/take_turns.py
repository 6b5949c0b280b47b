"""A rank runs one control call at a time, and enters a collective only when its peers are ready.

Symptom: overlapping control calls hang, and so does a call that reaches only some ranks.
Cause: a pause ends in a vote and a resume in a barrier, and a rank enters them without knowing
whether its peers will. docs/protocol.md has the rules.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

import functools
from enum import Enum

from rankstep.engines.vllm.eras import DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import by_agreement
from rankstep.engines.vllm.fixes.announce import ANNOUNCE
from rankstep.engines.vllm.fixes.local_repeat import LOCAL_REPEAT
from rankstep.engines.vllm.fixes.loop import IDLE_CALLBACKS
from rankstep.engines.vllm.fixes.resume_guard import RESUME_GUARD
from rankstep.engines.vllm.fixes.sleep_guard import SLEEP_GUARD
from rankstep.engines.vllm.fixes.turns.messages import Message
from rankstep.engines.vllm.fixes.turns.sequencer import Sequencer
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore, Payload
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Count, Order

_RELIED_ON = (
    # Also where `announce` is not needed, since upstream then has to do its work.
    *ANNOUNCE.relies_on,
    *SLEEP_GUARD.relies_on,
    IDLE_CALLBACKS,
    Order(
        f"{DP_ENGINE}.is_sleeping",
        "the answer follows from the pause and the executor",
        "is_scheduler_paused() is_sleeping return",
    ),
    Order(
        f"{DP_ENGINE}._invoke_utility_method",
        "a call is answered once, when its result is there",
        "get_result() add_done_callback() UtilityResult() failure_message= enqueue_output() return",
    ),
    Order(
        f"{DP_ENGINE}._handle_inputs_while_waiting",
        "only some messages are read within a step",
        "_INPUTS_HANDLED_DURING_STEP _handle_client_request()",
    ),
    Order(f"{DP_ENGINE}.pause_generation", "it is one pause", "pause_scheduler() return raise", 1),
    Order(
        f"{DP_ENGINE}.checkpoint_prepare",
        "it is at most one pause, which it does not wait for",
        "pause_generation() pause_scheduler() _checkpoint_state _checkpoint_state= return",
        1,
    ),
    Count(
        DP_ENGINE,
        "no other call pauses or resumes",
        "pause_scheduler() pause_generation() resume_scheduler()",
    ),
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
