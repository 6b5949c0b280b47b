"""An engine announces a wave only after it has joined that wave itself.

Symptom: after a pause, one rank waits in a dummy batch and another in `collective_rpc`.
Cause: a stock engine wakes its peers without setting `engines_running`, so a pause or abort that
follows can leave it idle while they step. Once the flag is set, it steps to the wave's closing
all-reduce whatever arrives, and its pause cannot return earlier.
Not needed from vLLM 0.33, whose engines do this.
"""

from __future__ import annotations

import sys
from enum import Enum

from rankstep.engines.vllm.eras import CLIENT, COORDINATOR, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.fixes.loop import LOOP
from rankstep.engines.vllm.upstream import EngineCore, Payload
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Order, Presence

# Shared with `no-first-req`, so that the two halves stand or fall together.
_RELIED_ON = (
    *LOOP,
    Order(
        COORDINATOR,
        "the coordinator passes an engine's start of a wave on to its peers",
        "start_wave wave_complete _send_start_wave()",
    ),
    Order(
        f"{CLIENT}:DPAsyncMPClient.add_request_async",
        "a front end wakes the ranks with FIRST_REQ, and in no other way",
        "engines_running engines_running= FIRST_REQ first_req_send_socket send() _send_input()",
    ),
    Presence(
        f"{CLIENT}:DPAsyncMPClient.__init__",
        "a front end has a socket for FIRST_REQ",
        "first_req_send_socket= current_wave=",
    ),
)
_TO_COORDINATOR = -1
# A front end's word that the rank to which it sent a request has begun no wave. It has no answer.
WAVE_OVERDUE = "rankstep_wave_overdue"


def announce_wave(engine: EngineCore) -> None:
    engine.engines_running = True
    message = sys.modules[ENGINE_MODULE].EngineCoreOutputs(start_wave=engine.current_wave)
    engine.output_queue.put_nowait((_TO_COORDINATOR, message))


def announce_if_due(engine: EngineCore) -> None:
    # A paused scheduler does not count the requests that it holds back.
    if not engine.engines_running and engine.scheduler.has_unfinished_requests():
        announce_wave(engine)


def _stand_in(engine: EngineCore, wave: int) -> None:
    """As safe as a request to this rank. If the peer is dead, the forward fails, as on stock."""
    if wave >= engine.current_wave and not (engine.engines_running or engine.is_scheduler_paused()):
        announce_wave(engine)


def _announce_after(handle_client_request: Method) -> Method:
    def wrapper(self: EngineCore, request_type: Enum, request: Payload) -> object:
        if request_type.name == "UTILITY" and request[2] == WAVE_OVERDUE:
            _stand_in(self, *request[3])
            return None
        result = handle_client_request(self, request_type, request)
        if agreed(self, ANNOUNCE.name):
            announce_if_due(self)
        return result

    return wrapper


def _never_from_an_old_wave(add_request: Method) -> Method:
    # Upstream announces a request from an old wave; up to 0.18 it does so even while paused.
    def wrapper(self: EngineCore, request: object, request_wave: int = 0) -> object:
        if agreed(self, ANNOUNCE.name):
            request_wave = max(request_wave, self.current_wave)
        return add_request(self, request, request_wave)

    return wrapper


ANNOUNCE = by_agreement(
    Fix(
        name="announce",
        summary="an engine that has work joins a wave, then announces it",
        module=ENGINE_MODULE,
        wraps=(
            Wrap("DPEngineCoreProc", "_handle_client_request", _announce_after),
            Wrap("DPEngineCoreProc", "add_request", _never_from_an_old_wave),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(until=Change.NO_FIRST_REQ), _RELIED_ON),
        needs=(AGREE.name,),
    )
)
