"""The deputy of a TensorRT-LLM rank.

MPI moves a message only during an MPI call, and a rank that waits for its device is in none.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rankstep.engines.trtllm.contract import TUNER_MODULE
from rankstep.engines.trtllm.upstream import Entries, Shapes, Tuner
from rankstep.patching.settings import read_peer_timeout
from rankstep.tuning.deputy import Deputy, blocked_ranks, is_blocked
from rankstep.tuning.peers import Peers
from rankstep.tuning.votes import Votes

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


def current_cache() -> Entries | None:
    return tuner.profiling_cache.cache if (tuner := _tuner()) else None


class DeviceDeputy(Deputy):
    """A deputy that also takes a busy device for a blocked rank.

    A voter has drained its own device first. So a device that stays busy is in a later collective,
    where it waits for that voter. The device of a rank that is merely late is idle.
    """

    def __init__(self, peers: Peers, votes: Votes, in_warm_up: Callable[[], bool]) -> None:
        tick = _TICK_SECONDS_PER_RANK * len(peers.ranks)
        super().__init__(peers, votes, tick, read_peer_timeout() * _SHARE_OF_PEER_TIMEOUT)
        self._in_warm_up, self._timing = in_warm_up, False
        self._stream: Any = None
        # The ops and shapes for which ranks that hit no longer meet, since one did not come.
        self.unmet: set[tuple[str, Shapes]] = set()

    def start(self) -> None:
        with self._turn:
            if not self._is_running:
                self._stream = current_stream()
            super().start()

    @contextmanager
    def silenced(self) -> Iterator[None]:
        if not (was_timing := self._timing):
            # Upstream would do so in the first timing, where nobody could answer for this rank.
            current_stream().synchronize()
        with super().silenced():
            self._timing = True
            try:
                yield
            finally:
                self._timing = was_timing

    def _cache(self) -> Entries | None:
        return current_cache()

    def _answer(self, cache: Entries) -> None:
        super()._answer(cache)
        with self._peers.lock:
            theirs: Entries = {}
            for invitation in self._peers.invitations():
                theirs |= invitation.entries
            # With the same tactic it would have nothing to add, so it need not be blocked for long.
            is_same = all(cache.get(key, ())[:2] == entry[:2] for key, entry in theirs.items())
            is_long = self._peers.rank in blocked_ranks(self._peers)
            if theirs and (is_long or (is_same and is_blocked(self._watched))):
                self.unmet |= {(op, shapes) for op, _, _, shapes in theirs}
                self._peers.decline()

    def _is_dismissed(self) -> bool:
        return not (_tuner() or self._in_warm_up())

    def _is_blocked(self) -> bool:
        # The stack comes first, because asking the device could spoil a capture.
        return super()._is_blocked() or not self._stream.query()
