"""A call that waits for an engine fails when the group has died.

Symptom: a pause or an RPC never returns after an engine, a worker or the coordinator was killed.
Cause: the front end fails its requests then, but not the calls that wait for an answer, and it
does not watch the coordinator at all.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

import asyncio
import sys

from rankstep.engines.vllm.eras import CLIENT, CLIENT_MODULE, needed_in
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL, after_roll_call, roll_of
from rankstep.engines.vllm.fixes.turns.messages import Kind, kind_of
from rankstep.engines.vllm.upstream import CoreClient
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Order, Presence

_RELIED_ON = (
    *ROLL_CALL.relies_on,
    Order(
        f"{CLIENT}:_process_utility_output",
        "a late answer to a call that has failed does no harm",
        "pop() set_result() set_exception() InvalidStateError raise",
    ),
    Presence(
        f"{CLIENT}:DPAsyncMPClient",
        "a front end notes what has died",
        "output_queue_task= engine_dead= coordinator= EngineDeadError()",
    ),
)
_WATCH_SECONDS = 1.0


def _death(client: CoreClient, *, needs_waves: bool) -> Exception | None:
    resources = client.resources
    reader, coordinator = resources.output_queue_task, resources.coordinator
    if resources.engine_dead or (reader is not None and reader.done()):
        error: Exception = sys.modules[CLIENT_MODULE].EngineDeadError()
        return error
    # With several API servers their parent owns the coordinator, and ends them all.
    if needs_waves and coordinator is not None and coordinator.proc.exitcode is not None:
        return RuntimeError("rankstep: the DP coordinator has died, so no wave can start")
    return None


def _watch_meanwhile(call_utility_async: Method) -> Method:
    async def wrapper(self: CoreClient, method: str, *args: object, **kwargs: object) -> object:
        roll, kind, loop = roll_of(self), kind_of(method), asyncio.get_running_loop()
        if roll is None:
            return await call_utility_async(self, method, *args, **kwargs)

        def look() -> None:
            timers[0] = loop.call_later(_WATCH_SECONDS, look)
            if REPORT_DEATH.name in roll.in_force and (
                error := _death(self, needs_waves=bool(kind))
            ):
                # They stay in the table, where a late answer expects to find them.
                for answer in list(self.utility_results.values()):
                    if not answer.done():
                        answer.set_exception(error)

        timers = [loop.call_later(_WATCH_SECONDS, look)]
        try:
            result = await call_utility_async(self, method, *args, **kwargs)
        finally:
            timers[0].cancel()
        # A pause can end well without the coordinator, and the next request would hang.
        checks = kind in (Kind.PAUSE, Kind.RESUME) and REPORT_DEATH.name in roll.in_force
        if checks and (error := _death(self, needs_waves=True)):
            raise error
        return result

    return wrapper


REPORT_DEATH = after_roll_call(
    Fix(
        name="report-death",
        summary="a waiting call fails when the group has died",
        module=CLIENT_MODULE,
        wraps=(Wrap("DPAsyncMPClient", "_call_utility_async", _watch_meanwhile),),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(ROLL_CALL.name,),
    )
)
