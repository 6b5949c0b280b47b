"""Control calls: which utility methods they are, their tickets, and their order."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Kind(Enum):
    PAUSE = auto()
    SLEEP = auto()
    PREPARE = auto()
    RESUME = auto()
    WAKE = auto()
    RPC = auto()
    OTHER = auto()


_KINDS = {
    "pause_scheduler": Kind.PAUSE,
    "pause_generation": Kind.PAUSE,
    "sleep": Kind.SLEEP,
    "checkpoint_prepare": Kind.PREPARE,
    "resume_scheduler": Kind.RESUME,
    "wake_up": Kind.WAKE,
    "collective_rpc": Kind.RPC,
    "checkpoint_restore": Kind.OTHER,
    "release_kv_cache_memory": Kind.OTHER,
}
_last_ticket_time = 0


def kind_of(method: str) -> Kind | None:
    return _KINDS.get(method.partition("@")[0])


def with_ticket(method: str, front_end: int) -> str:
    """The ticket rides on the method's name, so that the arguments travel as on stock."""
    global _last_ticket_time
    if method not in _KINDS:
        return method
    # Any order that all ranks share would do. The clock makes it fair between front ends.
    _last_ticket_time = max(time.monotonic_ns(), _last_ticket_time + 1)
    return f"{method}@{_last_ticket_time:020d}.{front_end}"


@dataclass(frozen=True)
class Call:
    front_end: int
    id: int
    method: str
    args: Sequence[Any]
    # Empty if the call may have gone to only some of the ranks.
    ticket: str
    arrival: int

    @property
    def kind(self) -> Kind:
        return _KINDS[self.method]

    @property
    def order(self) -> tuple[str, int]:
        """Calls without a ticket go first, or ranks could wait for each other at different ones."""
        return self.ticket, self.arrival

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
