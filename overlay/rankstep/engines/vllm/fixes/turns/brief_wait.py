"""A short, blocking wait for peers that are a moment behind. It saves a whole forward."""

from __future__ import annotations

import time
from collections.abc import Callable

# While a wave runs, a peer may be in a forward that waits for this rank, so the wait is short.
BUSY_SECONDS = 0.005
IDLE_SECONDS = 0.05
# A call can reach the ranks a step apart. Waiting at every step would slow down a busy peer.
STEPS_WITH_A_WAIT = 3
# At first the store's round trip is nap enough.
_NO_NAP_SECONDS = 0.001


def wait_briefly(done: Callable[[], bool], seconds: float) -> bool:
    """The naps grow, so the number of looks has a limit that no group size changes."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < seconds:
        if waited > _NO_NAP_SECONDS:
            time.sleep(waited / 4)
        if done():
            return True
    return False
