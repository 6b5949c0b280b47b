"""The front end no longer wakes the ranks.

Symptom: a request arrives during a pause, and the next `collective_rpc` hangs.
Cause: the client's FIRST_REQ wakes every rank but the one that got the request, on the guess that
this one will step. A paused rank does not. Only the engine knows, so the engine announces.
Not needed from vLLM's two-phase pause on (https://github.com/vllm-project/vllm/pull/39366).
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from rankstep.fixes.vllm.announce import ANNOUNCE
from rankstep.fixes.vllm.waves import covers, judge
from rankstep.patching.fix import Fix, Method, Wrap

_MODULE = "vllm.v1.engine.core_client"
# A stock engine announces a request from an old wave by itself. Marking every request as old
# keeps a rank without rankstep from stepping alone, now that no FIRST_REQ wakes its peers.
_OLD_WAVE = -1


class _SocketWithoutFirstReq:
    def __init__(self, client: Any) -> None:
        self._socket = client.first_req_send_socket
        # A cycle would put off the finalizer that stops the engines when the client is dropped.
        self._client = weakref.proxy(client)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    async def send(self, message: bytes) -> None:
        if sys.modules[_MODULE].msgspec.msgpack.decode(message)[0] == "FIRST_REQ":
            # As on stock, so that a drain does not return before the coordinator has reported.
            self._client.engines_running = True
        else:
            await self._socket.send(message)


def _drop_first_req(init: Method) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if covers(NO_FIRST_REQ.name, self.vllm_config):
            self.first_req_send_socket = _SocketWithoutFirstReq(self)

    return wrapper


def _mark_requests_old(send_input: Method) -> Method:
    def wrapper(self: Any, request_type: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request_type.name == "ADD" and isinstance(
            self.first_req_send_socket, _SocketWithoutFirstReq
        ):
            request.current_wave = _OLD_WAVE
        return send_input(self, request_type, request, *args, **kwargs)

    return wrapper


NO_FIRST_REQ = Fix(
    name="no-first-req",
    summary="the front end leaves the waking of ranks to the engines",
    module=_MODULE,
    wraps=(
        Wrap("DPAsyncMPClient", "__init__", _drop_first_req),
        Wrap("DPAsyncMPClient", "_send_input", _mark_requests_old),
    ),
    judge=judge,
    needs=(ANNOUNCE.name,),
)
