"""An engine announces a wave only after it has joined that wave itself.

Symptom: after a pause, one rank waits in a dummy batch and another in `collective_rpc`.
Cause: a stock engine wakes its peers without setting `engines_running`, so a pause or abort that
follows can leave it idle while they step. Once the flag is set, it steps to the wave's closing
all-reduce whatever arrives, and its pause cannot return earlier.
Not needed from vLLM 0.33, whose engines do this.
"""

from __future__ import annotations

import sys
from typing import Any

from rankstep.fixes.vllm.eras import CLIENT, CORE, DP_ENGINE, needed_in
from rankstep.fixes.vllm.scope import covers_engine
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap

# Shared with `no-first-req`, so that the two halves stand or fall together.
_RELIED_ON = (
    f"{DP_ENGINE}._handle_client_request",
    f"{DP_ENGINE}._has_global_unfinished_reqs",
    f"{DP_ENGINE}.add_request",
    f"{DP_ENGINE}.resume_scheduler",
    f"{DP_ENGINE}.run_busy_loop",
    f"{CORE}:EngineCoreProc._handle_client_request",
    f"{CORE}:EngineCoreProc._process_input_queue",
    f"{CORE}:EngineCoreProc.has_work",
    f"{CORE}:EngineCoreProc.pause_scheduler",
    f"{CLIENT}:AsyncMPClient._call_utility_async",
    f"{CLIENT}:DPAsyncMPClient.__init__",
    f"{CLIENT}:DPAsyncMPClient.add_request_async",
    "v1/engine/coordinator.py:DPCoordinatorProc.process_input_socket",
    "v1/core/sched/scheduler.py:Scheduler.get_num_unfinished_requests",
)
_MODULE = "vllm.v1.engine.core"
_TO_COORDINATOR = -1
# The utility call by which a front end asks whether this engine announces its waves.
ROLL_CALL = "rankstep_announces_waves"


def announce_wave(engine: Any) -> None:
    engine.engines_running = True
    message = sys.modules[_MODULE].EngineCoreOutputs(start_wave=engine.current_wave)
    engine.output_queue.put_nowait((_TO_COORDINATOR, message))


def _starts_own_waves(engine: Any) -> bool:
    return covers_engine(ANNOUNCE.name, engine)


def _announce_after(handle_client_request: Method) -> Method:
    def wrapper(self: Any, request_type: Any, request: Any) -> Any:
        # Made answerable only here, so that a yes proves this wrapper is in the engine's path.
        if request_type.name == "UTILITY" and request[2] == ROLL_CALL:
            announces = _starts_own_waves(self)
            setattr(self, ROLL_CALL, lambda: announces)
        result = handle_client_request(self, request_type, request)
        # A paused scheduler does not count the requests that it holds back.
        if (
            not self.engines_running
            and _starts_own_waves(self)
            and self.scheduler.has_unfinished_requests()
        ):
            announce_wave(self)
        return result

    return wrapper


def _never_from_an_old_wave(add_request: Method) -> Method:
    # Upstream announces a request from an old wave; up to 0.18 it does so even while paused.
    def wrapper(self: Any, request: Any, request_wave: int = 0) -> Any:
        if _starts_own_waves(self):
            request_wave = max(request_wave, self.current_wave)
        return add_request(self, request, request_wave)

    return wrapper


ANNOUNCE = Fix(
    name="announce",
    summary="an engine that has work joins a wave, then announces it",
    module=_MODULE,
    wraps=(
        Wrap("DPEngineCoreProc", "_handle_client_request", _announce_after),
        Wrap("DPEngineCoreProc", "add_request", _never_from_an_old_wave),
    ),
    relies_on=_RELIED_ON,
    judge=needed_in(Era(until=Change.NO_FIRST_REQ), _RELIED_ON),
)
