"""A barrier in the group's store that never blocks, and that a rank can leave until it is full.

One counter holds the ranks that are present, how many of them raised a flag, and whether the
meeting was called off. So every rank sees the same outcome, at a cost that does not grow with
the group.
"""

from __future__ import annotations

from typing import Any

_FLAG = 1 << 20
_CALLED_OFF = 1 << 40


class Meeting:
    def __init__(self, store: Any, rank: int, size: int, name: str, flag: bool) -> None:
        self.key = f"rankstep/meeting/{name}"
        self._store, self._rank, self._size = store, rank, size
        self._share = 1 + _FLAG * flag
        self._seen = {rank}
        store.set(_whereabouts(rank), self.key)
        self._value: int = store.add(self.key, self._share)

    @property
    def full(self) -> bool:
        return self._value % _FLAG == self._size

    @property
    def called_off(self) -> bool:
        return self._value >= _CALLED_OFF

    @property
    def flags(self) -> int:
        return self._value % _CALLED_OFF // _FLAG

    def look(self) -> bool:
        """Whether it is full now."""
        self._value = self._store.add(self.key, 0)
        return self.full

    def leave(self, *, call_off: bool = False) -> bool:
        """False if the last rank came first. Then the meeting has taken place, for all."""
        while True:
            if self.look():
                return False
            rest = self._value - self._share + _CALLED_OFF * call_off
            # Only the new value comes back. Leading zeros tell this rank's write from a peer's.
            signed = "0" * (self._rank + 1) + str(rest)
            if self._store.compare_set(self.key, str(self._value), signed) == signed.encode():
                self._store.set(_whereabouts(self._rank), "elsewhere")
                return True

    def absentees(self) -> list[int]:
        """The ranks that were not present at this or any earlier asking."""
        for rank in set(range(self._size)) - self._seen:
            key = _whereabouts(rank)
            if self._store.check([key]) and self._store.get(key) == self.key.encode():
                self._seen.add(rank)
        return sorted(set(range(self._size)) - self._seen)


def _whereabouts(rank: int) -> str:
    return f"rankstep/whereabouts/{rank}"
