"""The group's log of failures, in its store, and what the entries in it add up to."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from rankstep.engines.vllm.upstream import TCPStore

LOG, COUNT = "rankstep/failures", "rankstep/failures/count"
# A call has raised; the rank has begun that call again; the rank cannot go on; it can again.
RAISED, RETRIED, STUCK, FREED = "raised", "retried", "stuck", "freed"
# A rank that is `HALTED` runs no step but takes calls. After `FATAL` all ranks end.
HALTED, FATAL = "halted", "fatal"
LONGEST_TEXT = 600
LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|Broken pipe|ncclRemoteError")


class Entry(NamedTuple):
    """One rank's news."""

    kind: str
    rank: int
    # The call's ticket, or else its method's name.
    call: str = ""
    # Without any exception's message, so that it may enter a record.
    summary: str = ""
    cause: str = ""

    @property
    def text(self) -> str:
        return ": ".join(filter(None, (self.summary, self.cause)))


class Board:
    """One rank's view of the log. Each entry has a key of its own, so each is read once."""

    def __init__(self, store: TCPStore) -> None:
        self._store, self._read = store, 0
        self.raised: dict[tuple[int, str], Entry] = {}
        self._troubles: dict[int, Entry] = {}
        self._fatal: list[Entry] = []

    def post(self, entry: Entry) -> None:
        text = json.dumps(entry._replace(cause=entry.cause[:LONGEST_TEXT]))
        self._store.compare_set(f"{LOG}/{self._store.add(COUNT, 1)}", "", text)

    def refresh(self) -> None:
        """One round trip, unless there is news. It raises if the store is gone."""
        for number in range(self._read + 1, self._store.add(COUNT, 0) + 1):
            # An entry that is counted and not yet written is left for the next time.
            if (text := bytes(self._store.compare_set(f"{LOG}/{number}", "?", "?"))) == b"?":
                return
            self._read = number
            self.take(Entry(*json.loads(text)))

    def take(self, entry: Entry) -> None:
        if entry.kind == RAISED:
            self.raised[entry.rank, entry.call] = entry
            # No rank can be that many calls behind one that has failed.
            if len(self.raised) > 4096:
                del self.raised[next(iter(self.raised))]
        elif entry.kind == RETRIED:
            self.raised.pop((entry.rank, entry.call), None)
        elif entry.kind == FATAL:
            self._fatal.append(entry)
        elif entry.kind == FREED:
            self._troubles.pop(entry.rank, None)
        else:
            self._troubles[entry.rank] = entry

    def forget_fatal(self, call: str) -> None:
        self._fatal = [entry for entry in self._fatal if entry.call != call]

    def first_failure_of(self, call: str) -> Entry | None:
        return _first([entry for entry in list(self.raised.values()) if entry.call == call])

    @property
    def trouble(self) -> Entry | None:
        """Why the group cannot serve, if it cannot."""
        troubles = list(self._troubles.values())
        stuck = [entry for entry in troubles if entry.kind == STUCK]
        return _first(self._fatal) or _first(stuck) or _first(troubles)


def _first(entries: list[Entry]) -> Entry | None:
    """The peers of the first to fail see a lost connection, and then whatever follows from that."""
    cut_off = set()
    for entry in entries:
        if LOST_PEER.search(entry.cause):
            cut_off.add(entry.rank)
        elif not entry.cause or entry.rank not in cut_off:
            return entry
    return next(iter(entries), None)
