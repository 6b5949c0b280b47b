"""The front end no longer wakes the ranks.

Symptom: a request arrives during a pause, and the next `collective_rpc` hangs.
Cause: the client's FIRST_REQ starts a wave although the ranks are paused, and that START races
with the RPC to each of them. Only an engine knows whether it will step, so engines announce.
Not needed from vLLM's two-phase pause on (https://github.com/vllm-project/vllm/pull/39366).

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
from rankstep.fixes.vllm.waves import RELIED_ON, covers, judge
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import LEDGER

_MODULE = "vllm.v1.engine.core_client"


class _FirstReqFilter:
    """Stands in for the client's socket, which also carries elastic EP's messages."""

    def __init__(self, client: Any) -> None:
        self._socket = client.first_req_send_socket
        # A cycle would put off the finalizer that stops the engines when the client is dropped.
        self._client: Any = weakref.proxy(client)
        self._roll_call: asyncio.Task[None] | None = None
        self._engines_announce = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    async def send(self, message: bytes) -> None:
        decode = sys.modules[_MODULE].msgspec.msgpack.decode
        if self._engines_announce and decode(message)[0] == "FIRST_REQ":
            # As on stock, so that a drain does not return before the coordinator has reported.
            self._client.engines_running = True
        else:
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


def _call_roll_on_first_use(ensure_output_queue_task: Method) -> Method:
    def wrapper(self: Any) -> None:
        ensure_output_queue_task(self)
        # The constructor calls this before it has made the socket.
        if isinstance(socket := getattr(self, "first_req_send_socket", None), _FirstReqFilter):
            socket.start_roll_call()

    return wrapper


NO_FIRST_REQ = Fix(
    name="no-first-req",
    summary="the front end leaves the waking of ranks to the engines",
    module=_MODULE,
    wraps=(
        Wrap("DPAsyncMPClient", "__init__", _install_filter),
        Wrap("DPAsyncMPClient", "_ensure_output_queue_task", _call_roll_on_first_use),
    ),
    relies_on=RELIED_ON,
    judge=judge,
    needs=(ANNOUNCE.name,),
)
