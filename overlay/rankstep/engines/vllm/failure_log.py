"""The log of failures, which engines and workers share through a store, and what it adds up to."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from rankstep.engines.vllm.store import Store

# A call without a ticket has raised; the rank has begun that method again.
RAISED, RETRIED = "raised", "retried"
# A rank runs no step but takes calls; it takes no calls either; it does both again.
HALTED, STUCK, FREED = "halted", "stuck", "freed"
# All ranks must end.
FATAL = "fatal"
# Stands in the place of a call's name in the entry of a worker whose step has raised.
STEP = "step"
LONGEST_TEXT = 600
LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError")
_KEYS_FOR_EACH_RANK = 32


class Entry(NamedTuple):
    """One rank's report."""

    kind: str
    rank: int
    # Without any exception's message, so that it may enter a record.
    summary: str = ""
    cause: str = ""
    call: str = ""
    # Of a call that has raised: a digest of its arguments, and the time of day.
    arguments: str = ""
    time: float = 0.0

    @property
    def text(self) -> str:
        return ": ".join(filter(None, (self.summary, self.cause)))

    @property
    def may_be_consequence(self) -> bool:
        """A rank that has lost a peer, or only waits, may not be the one that has failed."""
        return bool(LOST_PEER.search(self.cause)) or (self.kind == STUCK and not self.cause)


class FailureLog:
    """One process's view of the log. The entries take turns on a fixed number of keys."""

    def __init__(self, store: Store | None, ranks: int) -> None:
        self.store, self._keys, self._last = store, _KEYS_FOR_EACH_RANK * ranks, 0
        self._unread: list[int] = []
        self.raised: dict[tuple[int, str], Entry] = {}
        self._troubles: dict[int, Entry] = {}
        self._fatal: list[Entry] = []

    def post(self, entry: Entry) -> None:
        entry = entry._replace(cause=entry.cause[:LONGEST_TEXT])
        if self.store is None:
            self.take(entry)
            return
        number = self.store.add("failures", 1)
        self.store.put(self._key(number), number, *entry)
        # The process may end next, and `put` does not wait.
        self.store.read(self._key(number))

    def refresh(self) -> None:
        """One round trip, unless there are new entries.

        A writer may stall or die between its number and its entry, so each is read by itself.
        """
        if store := self.store:
            known, self._last = self._last, store.count("failures")
            self._unread += range(known + 1, self._last + 1)
            for due in list(self._unread):
                [[number, *entry]] = store.read(self._key(due)) or [[0]]
                if number >= due:
                    self._unread.remove(due)
                if number == due:
                    self.take(Entry(*entry))

    def take(self, entry: Entry) -> None:
        if entry.kind == RAISED:
            self.raised[entry.rank, entry.call] = entry
        elif entry.kind == RETRIED:
            self.raised.pop((entry.rank, entry.call), None)
        elif entry.kind == FATAL:
            self._fatal.append(entry)
        elif entry.kind == FREED:
            self._troubles.pop(entry.rank, None)
        else:
            self._troubles[entry.rank] = entry

    def forget(self, which: Callable[[Entry], bool]) -> None:
        self._fatal = [entry for entry in self._fatal if not which(entry)]
        self._troubles = {rank: e for rank, e in list(self._troubles.items()) if not which(e)}

    @property
    def trouble(self) -> Entry | None:
        """Why the job cannot serve, if it cannot."""
        # A rank that knows a cause comes before one that only waits.
        troubles = sorted(self._troubles.values(), key=lambda entry: not entry.cause)
        stuck = [entry for entry in troubles if entry.kind == STUCK]
        return first_cause(self._fatal) or first_cause(stuck) or first_cause(troubles)

    def _key(self, number: int) -> str:
        return f"failures/{number % self._keys}"


def first_cause(entries: list[Entry]) -> Entry | None:
    """The peers of the first to fail see a lost connection, and then whatever follows from that."""
    cut_off = set()
    for entry in entries:
        if LOST_PEER.search(entry.cause):
            cut_off.add(entry.rank)
        elif not entry.cause or entry.rank not in cut_off:
            return entry
    return next(iter(entries), None)
