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
    return (fields[0], fields[19]) if (fields := _fields(pid)) else None


def parent_of(pid: int) -> int:
    return int(fields[1]) if (fields := _fields(pid)) else 0


def cpu_seconds(task: str) -> float:
    return sum(map(int, _fields(task)[11:13])) / os.sysconf("SC_CLK_TCK")


def _fields(task: int | str) -> list[str]:
    with contextlib.suppress(OSError), open(f"/proc/{task}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].decode().split()
    return []
