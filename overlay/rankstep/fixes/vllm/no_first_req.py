"""The front end no longer wakes the ranks.

Symptom: a request arrives during a pause, and the next `collective_rpc` hangs.
Cause: the client's FIRST_REQ starts a wave although the ranks are paused, and that START races
with the RPC to each of them. From 0.21 they ignore it, and the group is then taken to be awake
when it is not. Only an engine knows whether it will step, so engines announce.
Not needed from vLLM 0.33, which has no FIRST_REQ.

Without FIRST_REQ, an engine that does not announce would step alone on its first request. So the
client stays stock until each of its engines has said that it announces.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import weakref
from typing import Any

from rankstep.fixes.vllm.announce import ANNOUNCE, ROLL_CALL
from rankstep.fixes.vllm.scope import covers
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import LEDGER

_MODULE = "vllm.v1.engine.core_client"
_LEAVES_PAUSED = {
    "pause_scheduler": True,
    "sleep": True,
    "resume_scheduler": False,
    "wake_up": False,
}


class _FirstReqFilter:
    """Stands in for the client's socket, which also carries elastic EP's messages."""

    def __init__(self, client: Any) -> None:
        self._socket = client.first_req_send_socket
        # A cycle would put off the finalizer that stops the engines when the client is dropped.
        self._client: Any = weakref.proxy(client)
        self._roll_call: asyncio.Task[None] | None = None
        self._engines_announce = False
        self.paused_by_this_client = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    async def send(self, message: bytes) -> None:
        decode = sys.modules[_MODULE].msgspec.msgpack.decode
        if self._engines_announce and decode(message)[0] == "FIRST_REQ":
            # As on stock, so that a drain does not return before the coordinator has reported.
            # Paused ranks begin no wave, and the drain would wait for nothing.
            self._client.engines_running |= not self.paused_by_this_client
        else:
            self.start_roll_call()
            await self._socket.send(message)

    def start_roll_call(self) -> None:
        if self._roll_call is None:
            # A client built outside an event loop comes here again with its first call.
            with contextlib.suppress(RuntimeError):
                self._roll_call = asyncio.get_running_loop().create_task(self._call_roll())

    async def _call_roll(self) -> None:
        with contextlib.suppress(ReferenceError):
            engines = self._client.core_engines
            questions = [self._client._call_utility_async(ROLL_CALL, engine=e) for e in engines]
            answers = await asyncio.gather(*questions, return_exceptions=True)
            self._engines_announce = all(answer is True for answer in answers)
            # An unknown call fails with a bare Exception. Other errors mean a dead engine.
            if lacking := [
                str(rank)
                for rank, answer in zip(self._client.engine_ranks_managed, answers, strict=False)
                if answer is False or type(answer) is Exception
            ]:
                reason = f"{ANNOUNCE.name} is not active on rank {', '.join(lacking)}"
                LEDGER.leave_out(NO_FIRST_REQ.name, reason)


def _install_filter(init: Method) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if covers(NO_FIRST_REQ.name, self.vllm_config):
            self.first_req_send_socket = _FirstReqFilter(self)
            self.first_req_send_socket.start_roll_call()

    return wrapper


def _watch_control_calls(call_utility_async: Method) -> Method:
    async def wrapper(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if isinstance(socket := getattr(self, "first_req_send_socket", None), _FirstReqFilter):
            socket.start_roll_call()
            socket.paused_by_this_client = _LEAVES_PAUSED.get(method, socket.paused_by_this_client)
        return await call_utility_async(self, method, *args, **kwargs)

    return wrapper


NO_FIRST_REQ = Fix(
    name="no-first-req",
    summary="the front end leaves the waking of ranks to the engines",
    module=_MODULE,
    wraps=(
        Wrap("DPAsyncMPClient", "__init__", _install_filter),
        Wrap("DPAsyncMPClient", "_call_utility_async", _watch_control_calls),
    ),
    relies_on=ANNOUNCE.relies_on,
    judge=ANNOUNCE.judge,
    needs=(ANNOUNCE.name,),
)
