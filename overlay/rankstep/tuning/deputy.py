"""A thread that answers for a rank which is not going to come to a vote."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankstep.recorder.activity import FOR_DEVICE, IN_COLLECTIVE, classify, stack_of
from rankstep.tuning.peers import Peers
from rankstep.tuning.votes import Votes

BLOCKED = "blocked"


def is_blocked(thread: int) -> bool:
    """Going by its stack, which does not show a launch that waits for room on the device."""
    return classify(stack_of(thread)) in (IN_COLLECTIVE, FOR_DEVICE)


def blocked_ranks(peers: Peers) -> set[int]:
    return {rank for rank, is_so in peers.heard(BLOCKED).items() if is_so}


class Deputy(ABC):
    """Abstains if its rank has what a voter looks up, or if no rank can move.

    A blocked rank may only be waiting for a third one that is late. So it says that it is blocked,
    and abstains once every other rank has either come to the vote or said the same.
    """

    def __init__(self, peers: Peers, votes: Votes, tick: float, patience: float) -> None:
        self.votes = votes
        self._peers, self._tick, self._patience = peers, tick, patience
        self._is_running, self._blocked_seconds = False, 0.0
        self._turn = threading.RLock()
        self._watched = 0

    @abstractmethod
    def _cache(self) -> Any:
        """What its rank has. None while no peer can be waiting for it."""

    @abstractmethod
    def _is_dismissed(self) -> bool:
        """The thread never runs beside an engine that serves."""

    def start(self) -> None:
        """Call it from the thread that tunes."""
        with self._turn:
            self._watched = threading.get_ident()
            if self._peers.any_thread and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="rankstep-deputy", daemon=True).start()

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """A call from another thread could spoil a timing, or the capture of its CUDA graph."""
        with self._turn:
            self._count_blocked(False)
            yield

    def _is_blocked(self) -> bool:
        return is_blocked(self._watched)

    def _run(self) -> None:
        while True:
            time.sleep(self._tick)
            with self._turn:
                if self._is_dismissed():
                    self._is_running = False
                    return
                if (cache := self._cache()) is not None:
                    self._answer(cache)

    def _answer(self, cache: Any) -> None:
        peers, votes = self._peers, self.votes
        peers.poll()
        votes.abstain_if_in(cache)
        matters = self._blocked_seconds > self._patience or votes.open() or peers.invitations()
        self._count_blocked(bool(matters) and self._is_blocked())
        if peers.rank in (blocked := blocked_ranks(peers)):
            votes.abstain(lambda vote, *_: {*blocked, *peers.heard(vote)} >= set(peers.ranks))

    def _count_blocked(self, is_so: bool) -> None:
        # Counted, not read from a clock, so that a suspended job is not taken for a blocked one.
        self._blocked_seconds = self._blocked_seconds + self._tick if is_so else 0.0
        is_long = self._blocked_seconds > self._patience
        if is_long != (self._peers.rank in blocked_ranks(self._peers)):
            self._peers.post(BLOCKED, is_long)
