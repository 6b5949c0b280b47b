"""A latch is a file. A worker that waits at one goes on when the file is gone."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from pathlib import Path


def new_latch(folder: Path) -> Path:
    return folder / f"latch-{uuid.uuid4()}"


def wait_at_latch(latch: Path) -> None:
    """A worker that comes after the latch has gone does not wait, and does not bring it back."""
    with contextlib.suppress(FileNotFoundError):
        os.truncate(latch, 1)
    while latch.exists():
        time.sleep(0.002)


def has_waiter(latch: Path) -> bool:
    return latch.stat().st_size > 0
