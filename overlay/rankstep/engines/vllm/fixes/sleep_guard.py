"""A rank whose memory is released does not step.

Symptom: an illegal memory access in an engine that is asleep or half awake.
Cause: a resume unpauses the scheduler whatever the state of the memory, and up to 0.23 so does a
partial wake-up. Up to 0.20 a sleeping rank also joins a peer's wave.
The wake-up that restores the last of the memory resumes, so nothing is lost by waiting for it.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

from enum import Enum

from rankstep.engines.vllm.eras import DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.fixes.loop import LOOP, SLEEP
from rankstep.engines.vllm.fixes.queries import (
    awaits_restore,
    is_asleep,
    pauses_by_vote,
)
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore, Payload
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Order

_RELIED_ON = (
    *LOOP,
    SLEEP,
    Order(
        f"{DP_ENGINE}.wake_up",
        "a wake-up restores the memory, and then resumes",
        "wake_up() resume_scheduler() raise",
        1,
    ),
)


def _only_when_awake(resume_scheduler: Method) -> Method:
    def wrapper(self: EngineCore) -> object:
        if not (agreed(self, SLEEP_GUARD.name) and is_asleep(self)) or awaits_restore(self):
            return resume_scheduler(self)
        # From 0.33 a pause turns requests away. A resume admits them; they wait for the wake-up.
        if hasattr(self, "reject_new_requests"):
            self.reject_new_requests = False
        return None

    return wrapper


def _keep_start_until_awake(handle_client_request: Method) -> Method:
    def wrapper(self: EngineCore, request_type: Enum, request: Payload) -> object:
        state = state_of(self)
        if pauses_by_vote(self) or SLEEP_GUARD.name not in state.agreed:
            return handle_client_request(self, request_type, request)
        if request_type.name == "START_DP_WAVE" and is_asleep(self):
            state.kept_start = (request_type, request)
            return None
        result = handle_client_request(self, request_type, request)
        if not is_asleep(self) and (start := state.kept_start):
            state.kept_start = None
            handle_client_request(self, *start)
        return result

    return wrapper


SLEEP_GUARD = by_agreement(
    Fix(
        name="sleep-guard",
        summary="a rank whose memory is released stays paused",
        module=ENGINE_MODULE,
        wraps=(
            Wrap("DPEngineCoreProc", "resume_scheduler", _only_when_awake),
            Wrap("DPEngineCoreProc", "_handle_client_request", _keep_start_until_awake),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(AGREE.name,),
    )
)
