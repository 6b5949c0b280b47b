"""Numbered votes on the ops of a family. Each rank takes part in each, or abstains from it.

A rank that hits its cache sends nothing, as on stock. It abstains when a peer that missed asks.
So the numbers stay equal on all ranks, however often each of them has called the op.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from rankstep.tuning.peers import RECEIVED, Peers

RESULTS = "results"


class Vote(NamedTuple):
    """The tag of one vote."""

    family: Hashable
    number: int


class CacheReport(NamedTuple):
    """What one rank has and lacks for a call. Each autotuner has keys and entries of its own."""

    # The keys of each profile that it lacks. None from a rank that abstains.
    lacking: Sequence[Any] | None
    entries: dict[Any, Any]
    # A rank that has one of these keys will not come.
    looked_up: tuple[Hashable, ...] = ()
    # How it is about to tune, where ranks can differ in that.
    plan: Any = None


class Votes:
    """The votes that one rank has cast since the tuning began."""

    def __init__(self, peers: Peers, settled_entries: Callable[[], Mapping[Any, Any]]) -> None:
        self._peers, self._settled_entries = peers, settled_entries
        self._cast: Counter[Hashable] = Counter()
        self.has_abstained = False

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
                tag: voters_among(self._peers.heard(tag))
                for tag in self._peers.open_tags()
                if isinstance(tag, Vote) and tag.number == self._cast[tag.family] + 1
            }

    def abstain(self, because: Callable[[Vote, int, CacheReport], bool]) -> None:
        """From each open vote in which some voter gives a reason. They get what they lack."""
        with self._peers.lock:
            for vote, reports in self.open().items():
                if any(because(vote, rank, report) for rank, report in reports.items()):
                    cache = self._settled_entries()
                    wanted = [
                        p for r in reports.values() for p in (r.looked_up, *(r.lacking or ()))
                    ]
                    found = {key: entry for p in wanted for key in p if (entry := cache.get(key))}
                    self.has_abstained = True
                    self.cast(vote.family, CacheReport(None, found))
                    for tag in (vote, (vote, RESULTS), ((vote, RESULTS), RECEIVED)):
                        self._peers.close(tag)

    def abstain_if_in(self, cache: Container[object]) -> None:
        self.abstain(lambda _, __, report: any(key in cache for key in report.looked_up))

    def give_way(
        self, posts: dict[int, Any], unless: Callable[[CacheReport], bool] = lambda _: False
    ) -> None:
        """What a rank does about other votes while it waits, and has got `posts` so far."""
        # A voter that has taken part in this wait is only a step ahead.
        ahead = voters_among(posts)
        self.abstain(lambda _, rank, report: rank not in ahead and not unless(report))


def voters_among(posts: dict[int, Any]) -> dict[int, Any]:
    """All but the abstentions."""
    return {
        rank: post
        for rank, post in posts.items()
        if not isinstance(post, CacheReport) or post.lacking is not None
    }
