"""The front end no longer wakes the ranks.

Symptom: a request arrives during a pause, and the next `collective_rpc` hangs.
Cause: the client's FIRST_REQ starts a wave although the ranks are paused, and that START races
with the RPC to each of them. From 0.21 they ignore it, and the group is then taken to be awake
when it is not. Only an engine knows whether it will step, so engines announce.
Not needed from vLLM 0.33, which has no FIRST_REQ.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import weakref

from rankstep.engines.vllm.eras import CLIENT_MODULE
from rankstep.engines.vllm.fixes.announce import ANNOUNCE, WAVE_OVERDUE
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL, RollCall, after_roll_call, roll_of
from rankstep.engines.vllm.fixes.turns.messages import Kind, kind_of
from rankstep.engines.vllm.upstream import CoreClient
from rankstep.patching.fix import Fix, Method, Wrap

_LEAVES_PAUSED = {Kind.PAUSE: True, Kind.SLEEP: True, Kind.RESUME: False, Kind.WAKE: False}
_OVERDUE_SECONDS = 1.0


class _FirstReqFilter:
    """The client's socket without FIRST_REQ. Elastic EP's messages still pass."""

    def __init__(self, client: CoreClient, roll: RollCall) -> None:
        self._socket = client.first_req_send_socket
        self._client: CoreClient = weakref.proxy(client)
        self._roll = roll
        self.paused_by_this_client = False
        self._watch: asyncio.TimerHandle | None = None

    def __getattr__(self, name: str) -> object:
        return getattr(self._socket, name)

    async def send(self, message: bytes) -> None:
        decode = sys.modules[CLIENT_MODULE].msgspec.msgpack.decode
        if NO_FIRST_REQ.name in self._roll.in_force and decode(message)[0] == "FIRST_REQ":
            # As on stock, so that a drain does not return before the coordinator has reported.
            # Paused ranks begin no wave, and the drain would wait for nothing.
            self._client.engines_running |= not self.paused_by_this_client
            self._watch_wave(self._client.current_wave)
        else:
            self._roll.start()
            await self._socket.send(message)

    def _watch_wave(self, wave: int) -> None:
        loop = asyncio.get_running_loop()
        if self._watch is None or self._watch.when() < loop.time():
            self._watch = loop.call_later(_OVERDUE_SECONDS, self._tell_if_overdue, wave)

    def _tell_if_overdue(self, wave: int) -> None:
        """A rank that has died announces nothing, and only a forward would find that out."""
        module = sys.modules[CLIENT_MODULE]
        with contextlib.suppress(ReferenceError, module.EngineDeadError):
            client = self._client
            call = client.client_index, 0, WAVE_OVERDUE, (client.current_wave,)
            for engine in client.core_engines if client.current_wave == wave else ():
                client._send_input(module.EngineCoreRequestType.UTILITY, call, engine)


def _install_filter(init: Method) -> Method:
    def wrapper(self: CoreClient, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        if roll := roll_of(self):
            self.first_req_send_socket = _FirstReqFilter(self, roll)

    return wrapper


def _watch_control_calls(call_utility_async: Method) -> Method:
    async def wrapper(self: CoreClient, method: str, *args: object, **kwargs: object) -> object:
        socket, kind = getattr(self, "first_req_send_socket", None), kind_of(method)
        if isinstance(socket, _FirstReqFilter) and kind in _LEAVES_PAUSED:
            socket.paused_by_this_client = _LEAVES_PAUSED[kind]
        return await call_utility_async(self, method, *args, **kwargs)

    return wrapper


NO_FIRST_REQ = after_roll_call(
    Fix(
        name="no-first-req",
        summary="the front end leaves the waking of ranks to the engines",
        module=CLIENT_MODULE,
        wraps=(
            Wrap("DPAsyncMPClient", "__init__", _install_filter),
            Wrap("DPAsyncMPClient", "_call_utility_async", _watch_control_calls),
        ),
        relies_on=ANNOUNCE.relies_on,
        judge=ANNOUNCE.judge,
        needs=(ROLL_CALL.name, ANNOUNCE.name),
    )
)
