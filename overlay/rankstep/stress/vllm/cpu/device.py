"""A device's queue: a launch returns at once, and the work runs later and in order."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class DeviceQueue:
    """A thread that takes the place of a GPU's stream."""

    def __init__(self) -> None:
        # How long each piece of work waits for its turn. At 0 the worker does not use the queue.
        self.lag = 0.0
        self._stream = ThreadPoolExecutor(1, "device")
        self._launched: list[Future[None]] = []

    def launch(self, work: Callable[[], None]) -> None:
        def run_late() -> None:
            time.sleep(self.lag)
            work()

        self._launched.append(self._stream.submit(run_late))

    def synchronize(self) -> None:
        launched, self._launched = self._launched, []
        for work in launched:
            work.result()
