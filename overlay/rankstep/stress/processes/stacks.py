"""Asks processes for their stacks, by a signal that does nothing by default."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path


def answer_with_stacks(scratch: Path) -> None:
    # faulthandler answers even when the main thread is blocked in a collective.
    stacks = os.open(scratch / f"{os.getpid()}.stacks", os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.register(signal.SIGURG, stacks, all_threads=True)


def collect_stacks(scratch: Path, pids: Collection[int]) -> dict[int, str]:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGURG)
    # A dump has no closing mark to wait for, and takes well under a millisecond.
    time.sleep(0.3)
    return {pid: (scratch / f"{pid}.stacks").read_text(errors="replace") for pid in pids}
