"""A thread that answers for a rank which is not going to come to a vote.

MPI moves a message only during an MPI call, and a rank that waits for its device is in none.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rankstep.engines.trtllm.contract import TUNER_MODULE
from rankstep.engines.trtllm.fixes.tuning.peers import Peers
from rankstep.engines.trtllm.fixes.tuning.votes import Votes
from rankstep.engines.trtllm.upstream import Entries, Tuner
from rankstep.patching.settings import read_peer_timeout

# Each look asks once for each peer.
_TICK_SECONDS_PER_RANK = 0.004
_SHARE_OF_PEER_TIMEOUT = 1 / 48


def current_stream() -> Any:
    return sys.modules["torch"].cuda.current_stream()


def _tuner() -> Tuner | None:
    tuner: Tuner | None = getattr(
        getattr(sys.modules.get(TUNER_MODULE), "AutoTuner", None), "_instance", None
    )
    return tuner if tuner and tuner.is_tuning_mode else None


def current_cache() -> Entries:
    return tuner.profiling_cache.cache if (tuner := _tuner()) else {}


class Deputy:
    """Abstains if the rank's cache has what a voter looks up, or if its device is blocked.

    A voter has drained its own device first. So a device that stays busy is in a later collective,
    where it waits for that voter. The device of a rank that is merely late is idle.
    """

    def __init__(self, peers: Peers, votes: Votes, in_warm_up: Callable[[], bool]) -> None:
        self.votes = votes
        self._peers, self._in_warm_up = peers, in_warm_up
        self._tick = _TICK_SECONDS_PER_RANK * len(peers.ranks)
        self._patience = read_peer_timeout() * _SHARE_OF_PEER_TIMEOUT
        self._is_running, self._busy_seconds = False, 0.0
        self._turn = threading.RLock()
        self._timing = False

    def start(self) -> None:
        """It runs until the tuning ends, and so never beside an engine that serves."""
        with self._turn:
            if self._peers.any_thread and not self._is_running:
                self._is_running = True
                stream = current_stream()
                threading.Thread(
                    target=self._run, args=(stream,), name="rankstep-deputy", daemon=True
                ).start()

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """A call from another thread could spoil a timing, or the capture of its CUDA graph."""
        if not (was_timing := self._timing):
            # Upstream would do so in the first timing, where nobody could answer for this rank.
            current_stream().synchronize()
        with self._turn:
            self._timing = True
            try:
                yield
            finally:
                self._timing = was_timing

    def _run(self, stream: Any) -> None:
        while True:
            time.sleep(self._tick)
            with self._turn:
                if _tuner():
                    self._answer(stream)
                elif not self._in_warm_up():
                    self._is_running = False
                    return

    def _answer(self, stream: Any) -> None:
        peers, cache = self._peers, current_cache()
        peers.poll()
        self.votes.abstain(lambda _, report: any(key in cache for key in report.looked_up))
        is_awaited = self.votes.open() or peers.is_invited()
        # Counted, not read from a clock, so that a suspended job is not taken for a blocked one.
        is_busy = is_awaited and not stream.query()
        self._busy_seconds = self._busy_seconds + self._tick if is_busy else 0.0
        if self._busy_seconds > self._patience:
            self._busy_seconds = 0.0
            self.votes.abstain(lambda *_: True)
            peers.decline()
