"""Tells one process from any other, so that a reader on its machine can ask whether it lives."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path


@functools.cache
def machine() -> str:
    """Equal only where process ids mean the same."""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def status_of(pid: int) -> tuple[str, str] | None:
    """Its state's letter and its start time; None if there is no such process."""
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], fields[19]
    return None
