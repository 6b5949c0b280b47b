"""The front end waits for events where upstream sleeps. It comes with `fast-pause`.

Symptom: a pause takes 20 ms longer than its engines do, and a drain up to a second longer.
Cause: the first sleep gives aborted requests time to end, and the second polls a flag.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
import types
from collections.abc import Awaitable, Callable

from rankstep.engines.vllm.eras import CLIENT, needed_in
from rankstep.engines.vllm.fixes.fast_pause import FAST_PAUSE
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL, after_roll_call, roll_of
from rankstep.engines.vllm.state import client_state_of
from rankstep.engines.vllm.upstream import AsyncLLM, CoreClient
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Order

_MODULE = "vllm.v1.engine.async_llm"
_LLM = "v1/engine/async_llm.py:AsyncLLM"
_RELIED_ON = (
    Order(
        f"{_LLM}.pause_generation",
        "a pause sleeps once, after the engines have answered",
        "pause_scheduler_async() pause_generation_async() asyncio sleep()",
    ),
    Order(
        f"{_LLM}.wait_for_requests_to_drain",
        "a drain sleeps between its looks at the engines",
        "dp_engines_running() asyncio sleep() return",
    ),
    Order(
        f"{CLIENT}:DPAsyncMPClient.get_output_async",
        "outputs come through one queue",
        "outputs_queue get()",
    ),
    Order(
        f"{CLIENT}:DPAsyncMPClient.dp_engines_running",
        "one attribute says whether the engines run",
        "engines_running return",
    ),
)
# An output passes from task to task, one hop for each turn of the loop. vLLM's own take four.
_HOPS = 16
# Only a resume that comes at once can keep the output handler busy for this long.
_MOST_SECONDS = 1.0

_Wait = Callable[[AsyncLLM, float], Awaitable[None]]


async def _until_outputs_are_delivered(llm: AsyncLLM, _: float) -> None:
    """An engine sends its last outputs before its reply, so they are in the queue by now."""
    queue, handler = llm.engine_core.outputs_queue, llm.output_handler
    deadline = time.monotonic() + _MOST_SECONDS
    while handler and not handler.done() and time.monotonic() < deadline:
        if queue.empty() and queue._getters:
            break
        await asyncio.sleep(0)
    for _hop in range(_HOPS):
        await asyncio.sleep(0)


class _WakeDrains:
    """A setter for the client's `engines_running`. Without `__get__`, reads are as before."""

    def __set__(self, client: CoreClient, running: bool) -> None:
        vars(client)["engines_running"] = running
        if not running and (state := client_state_of(client)):
            for idle in state.drains:
                idle.set()


async def _until_engines_are_idle(llm: AsyncLLM, seconds: float) -> None:
    client = llm.engine_core
    if not hasattr(type(client), "engines_running"):
        type(client).engines_running = _WakeDrains()  # type: ignore[assignment]
    drains, idle = client._rankstep.drains, asyncio.Event()
    drains.add(idle)
    try:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(idle.wait(), seconds)
    finally:
        drains.remove(idle)


class _PrivateAsyncio:
    """The `asyncio` module with another `sleep`."""

    def __init__(self, llm: AsyncLLM, wait: _Wait) -> None:
        self.sleep = types.MethodType(wait, llm)

    def __getattr__(self, name: str) -> object:
        return getattr(asyncio, name)


def _instead_of_sleeping(wait: _Wait) -> Callable[[Method], Method]:
    def around(method: Method) -> Method:
        async def wrapper(self: AsyncLLM, *args: object, **kwargs: object) -> object:
            roll = roll_of(self.engine_core)
            if not roll or NO_SLEEPS.name not in roll.in_force or hasattr(method, "__wrapped__"):
                return await method(self, *args, **kwargs)
            # Upstream's own code, with a private `asyncio`, so that no other sleep is touched.
            names = method.__globals__ | {"asyncio": _PrivateAsyncio(self, wait)}
            rebound = types.FunctionType(
                method.__code__, names, None, method.__defaults__, method.__closure__
            )
            rebound.__kwdefaults__ = method.__kwdefaults__
            return await rebound(self, *args, **kwargs)

        return wrapper

    return around


NO_SLEEPS = after_roll_call(
    Fix(
        name="no-sleeps",
        summary="a pause and a drain return on the event that upstream sleeps for",
        module=_MODULE,
        wraps=(
            Wrap(
                "AsyncLLM", "pause_generation", _instead_of_sleeping(_until_outputs_are_delivered)
            ),
            Wrap(
                "AsyncLLM",
                "wait_for_requests_to_drain",
                _instead_of_sleeping(_until_engines_are_idle),
            ),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(ROLL_CALL.name, FAST_PAUSE.name),
        opt_in=True,
        enabled_with=FAST_PAUSE.name,
    )
)
