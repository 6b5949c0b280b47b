"""vLLM spins on its queues, which on a CPU takes the cores from the work that it waits for."""

from __future__ import annotations

import functools
import os
import threading
import time

from rankstep.stress.vllm.cpu.environment import FORWARD_MS_VARIABLE

_SHORTEST_SECONDS = 0.0004
_LONGEST_SECONDS = 0.004
_TIMED_SECONDS = 0.0002
# More computing than this between two yields means that a message came, and the wait is new.
_ONE_SPIN_SECONDS = 0.00015


class _Spinner(threading.local):
    """The lengthening naps of one thread that spins."""

    computed = 0.0
    nap = _SHORTEST_SECONDS

    def rest(self) -> None:
        new_wait = time.thread_time() - self.computed > _ONE_SPIN_SECONDS
        self.nap = _SHORTEST_SECONDS if new_wait else min(self.nap * 1.5, _LONGEST_SECONDS)
        time.sleep(self.nap)
        self.computed = time.thread_time()


def sleep_instead_of_yielding() -> None:
    # Slow forwards leave the cores free, and are there to be timed, which long naps would blur.
    timed = int(os.environ.get(FORWARD_MS_VARIABLE, 0))
    os.sched_yield = functools.partial(time.sleep, _TIMED_SECONDS) if timed else _Spinner().rest
