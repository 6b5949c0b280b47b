"""What a front end sends to an engine, which of it is a control call, and the calls' tickets."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from rankstep.engines.vllm.upstream import Payload


class Kind(Enum):
    """The kinds of control call: those that can lead a rank into a collective."""

    PAUSE = auto()
    SLEEP = auto()
    PREPARE = auto()
    RESUME = auto()
    WAKE = auto()
    RPC = auto()
    MEMORY = auto()


_KINDS = {
    "pause_scheduler": Kind.PAUSE,
    "pause_generation": Kind.PAUSE,
    "sleep": Kind.SLEEP,
    "checkpoint_prepare": Kind.PREPARE,
    "resume_scheduler": Kind.RESUME,
    "wake_up": Kind.WAKE,
    "collective_rpc": Kind.RPC,
    "execute_dummy_batch": Kind.RPC,
    "barrier": Kind.RPC,
    "checkpoint_restore": Kind.MEMORY,
    "release_kv_cache_memory": Kind.MEMORY,
}
_last_ticket_time = 0


def kind_of(method: str) -> Kind | None:
    return _KINDS.get(method.partition("@")[0])


def name_of_rpc(method: object) -> str:
    return method[:80] if isinstance(method, str) else "a function"


def with_ticket(method: str, front_end: int) -> str:
    """The ticket rides on the method's name, so that the arguments travel as on stock."""
    global _last_ticket_time
    if method not in _KINDS:
        return method
    # Not a count from zero, which a restarted front end would repeat.
    _last_ticket_time = max(time.monotonic_ns(), _last_ticket_time + 1)
    return f"{method}@{_last_ticket_time}.{front_end}"


@dataclass(eq=False)
class Message:
    """What an engine has read: a request, an abort, a utility call or a wake-up."""

    type: str
    request: Payload
    upstream: Callable[[Payload], object]
    # An abort does not say who sent it.
    front_end: int | None = None
    method: str = ""
    args: Sequence[object] = ()
    kind: Kind | None = None
    # Only a call that has gone to every rank has one.
    ticket: str = ""
    # Whether the group has given it its place in the order.
    placed: bool = False
    # Whether this rank had gone on without it.
    missed: bool = False
    answered: bool = False

    @classmethod
    def read(cls, type: str, request: Payload, upstream: Callable[[Payload], object]) -> Message:
        if type != "UTILITY":
            return cls(type, request, upstream, request[0].client_index if type == "ADD" else None)
        front_end, call_id, name, args = request
        method, _, ticket = name.partition("@")
        as_on_stock = front_end, call_id, method, args
        return cls(type, as_on_stock, upstream, front_end, method, args, kind_of(method), ticket)

    @property
    def needs_place(self) -> bool:
        return bool(self.ticket) and not self.placed

    @property
    def rpc(self) -> str:
        """The worker's method, for a `collective_rpc`."""
        return name_of_rpc(self.argument(0, "")) if self.method == "collective_rpc" else ""

    @property
    def mode(self) -> object:
        default = "wait" if self.kind is Kind.PREPARE else "abort"
        return self.argument(1 if self.kind is Kind.SLEEP else 0, default)

    @property
    def pauses(self) -> bool:
        """False also where upstream will refuse the arguments."""
        if self.kind is Kind.SLEEP and not isinstance(self.argument(0, 1), (int, float)):
            return False
        return self.kind in (Kind.PAUSE, Kind.SLEEP) and self.mode in ("abort", "wait", "keep")

    @property
    def releases_memory(self) -> bool:
        return self.kind is Kind.SLEEP and self.pauses and self.argument(0, 1) >= 1

    def argument(self, index: int, default: object) -> Any:
        return self.args[index] if index < len(self.args) else default
