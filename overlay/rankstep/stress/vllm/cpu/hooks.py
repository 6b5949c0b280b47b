"""What scenarios call on a worker through `collective_rpc`. Over HTTP, arguments are strings."""

from __future__ import annotations

import os
import time
from pathlib import Path

from rankstep.stress.history import Writer
from rankstep.stress.vllm.cpu.device import DeviceQueue
from rankstep.stress.vllm.cpu.moe import ExpertShard


class ScenarioHooks:
    """The worker calls of the scenarios."""

    _dp_rank: int
    # Among its rank's workers.
    _worker_number: int
    _shard: ExpertShard
    _device_queue: DeviceQueue
    _history: Writer
    _forwards: int
    _latch_after: dict[int, str]
    _next_wake_fails: bool

    def begin_scenario(self, history: str) -> None:
        self.set_device_lag("0")
        self._history.close()
        # A rank's first worker speaks for it.
        self._history = Writer(Path(history if self._worker_number == 0 else os.devnull))
        self._shard.load(0)

    def load_version(self, version: str, ballast: str = "") -> None:
        with self._history.inside(self._dp_rank, "update", version=int(version)):
            self._shard.update(int(version))

    def load_version_alone(self, version: str) -> None:
        """As from a disk: no collective."""
        with self._history.inside(self._dp_rank, "update", version=int(version)):
            self._shard.load(int(version))

    def meet_peers(self) -> None:
        self._shard.barrier()

    def meet_peers_slowly(self, seconds: str) -> None:
        self._shard.barrier()
        time.sleep(float(seconds))
        self._shard.barrier()

    def set_device_lag(self, seconds: str) -> None:
        self._device_queue.synchronize()
        self._device_queue.lag = float(seconds)

    def hold_at_latch(self, latch: str) -> None:
        if self._worker_number == 0:
            with self._history.inside(self._dp_rank, "gate"):
                Path(latch).touch()
                _wait_while_exists(latch)

    def hold_later(self, latch: str, forwards: int) -> None:
        self._latch_after[self._forwards + forwards] = latch

    def echo(self, word: str, failing_worker: str = "", latch: str = "") -> str:
        """One worker raises at once. The others answer when there is no latch."""
        if failing_worker == str(self._worker_number):
            raise ValueError(f"worker {self._worker_number} cannot say {word}")
        with self._history.inside(self._dp_rank, "gate"):
            _wait_while_exists(latch)
        return word

    def fail_next_wake(self, rank: str) -> None:
        self._next_wake_fails = rank == str(self._dp_rank)


def _wait_while_exists(latch: str) -> None:
    while os.path.exists(latch):
        time.sleep(0.002)
