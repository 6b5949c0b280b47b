"""The deputy of a FlashInfer rank. It calls the store alone, and never CUDA."""

from __future__ import annotations

import atexit
import sys
import time
from collections.abc import Container

from rankstep.engines.flashinfer.contract import TUNER_MODULE
from rankstep.patching.settings import read_peer_timeout
from rankstep.tuning.deputy import Deputy
from rankstep.tuning.peers import Peers
from rankstep.tuning.votes import Votes

_TICK_SECONDS = 0.01
_SHARE_OF_PEER_TIMEOUT = 1 / 4


class StoreDeputy(Deputy):
    """It serves while the group is set. A program may leave it set, so it also tires when idle."""

    def __init__(self, peers: Peers, votes: Votes, names: Container[object]) -> None:
        self._timeout = read_peer_timeout()
        super().__init__(peers, votes, _TICK_SECONDS, self._timeout * _SHARE_OF_PEER_TIMEOUT)
        self._names, self._until, self._has_ended = names, 0.0, False
        # A thread that is inside torch when Python ends can abort the process.
        atexit.register(self.dismiss)

    def start(self) -> None:
        self._until = time.monotonic() + self._timeout
        super().start()

    def dismiss(self) -> None:
        with self._turn:
            self._has_ended = True
        atexit.unregister(self.dismiss)

    def _cache(self) -> Container[object]:
        return self._names

    def _is_dismissed(self) -> bool:
        tuner = sys.modules[TUNER_MODULE].AutoTuner._instance
        if tuner and tuner.is_tuning_mode:
            self._until = time.monotonic() + self._timeout
        return self._has_ended or time.monotonic() > self._until

    def _answer(self, cache: Container[object]) -> None:
        try:
            super()._answer(cache)
        except RuntimeError:
            # A store that has gone is for the tuning thread to report.
            self._has_ended = True
