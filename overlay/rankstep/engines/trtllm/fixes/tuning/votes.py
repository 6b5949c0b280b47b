"""Numbered votes on the ops of a family. Each rank takes part in each, or abstains from it.

A rank that hits its cache sends nothing, as on stock. It abstains when a peer that missed asks.
So the numbers stay equal on all ranks, however often each of them has called the op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from rankstep.engines.trtllm.fixes.tuning.call import Profile
from rankstep.engines.trtllm.fixes.tuning.peers import RECEIVED, Peers
from rankstep.engines.trtllm.upstream import Entries

RESULTS = "results"


class Vote(NamedTuple):
    """The tag of one vote."""

    family: Hashable
    number: int


class CacheReport(NamedTuple):
    """What one rank has and lacks for a call."""

    # None from a rank that abstains.
    lacking: list[Profile] | None
    entries: Entries
    # A rank that has one of these keys will hit.
    looked_up: Profile = ()


class Votes:
    """The votes that one rank has cast since the warm-up began."""

    def __init__(self, peers: Peers, settled_entries: Callable[[], Entries]) -> None:
        self._peers, self._settled_entries = peers, settled_entries
        self._cast: Counter[Hashable] = Counter()

    def cast(self, family: Hashable, report: CacheReport) -> Vote:
        with self._peers.lock:
            self._cast[family] += 1
            vote = Vote(family, self._cast[family])
            self._peers.post(vote, report)
        return vote

    def open(self) -> dict[Vote, dict[int, CacheReport]]:
        """The votes in which peers wait for this rank, with the reports of those peers."""
        with self._peers.lock:
            return {
                tag: {
                    rank: r for rank, r in self._peers.heard(tag).items() if r.lacking is not None
                }
                for tag in self._peers.open_tags()
                if isinstance(tag, Vote) and tag.number == self._cast[tag.family] + 1
            }

    def abstain(self, because: Callable[[int, CacheReport], bool]) -> None:
        """From each open vote in which some voter gives a reason. They get what they lack."""
        with self._peers.lock:
            for vote, reports in self.open().items():
                if any(because(rank, report) for rank, report in reports.items()):
                    cache = self._settled_entries()
                    wanted = [
                        p for r in reports.values() for p in (r.looked_up, *(r.lacking or ()))
                    ]
                    found = {key: entry for p in wanted for key in p if (entry := cache.get(key))}
                    self.cast(vote.family, CacheReport(None, found))
                    for tag in (vote, (vote, RESULTS), ((vote, RESULTS), RECEIVED)):
                        self._peers.close(tag)
