"""Asks a cluster's processes for their stacks and ledgers, by signals that default to nothing."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rankstep import boot
from rankstep.patching.ledger import LEDGER

_STACKS_SIGNAL = signal.SIGURG
_LEDGER_SIGNAL = signal.SIGWINCH


def install(scratch: Path) -> None:
    def write_ledger(*_: object) -> None:
        active = [name for name in LEDGER.entries if LEDGER.is_active(name)]
        draft = scratch / f"{os.getpid()}.draft"
        draft.write_text(json.dumps({"hooked": boot.is_installed(), "fixes": active}))
        draft.replace(draft.with_suffix(".ledger"))

    # faulthandler answers even when the main thread is blocked in a collective.
    stacks = os.open(scratch / f"{os.getpid()}.stacks", os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.register(_STACKS_SIGNAL, stacks, all_threads=True)
    signal.signal(_LEDGER_SIGNAL, write_ledger)


def collect_ledger(scratch: Path, pid: int) -> dict[str, Any]:
    path = scratch / f"{pid}.ledger"
    # Python runs the handler only when the main thread next wakes, which a repeat brings about.
    for _ in range(600):
        os.kill(pid, _LEDGER_SIGNAL)
        time.sleep(0.05)
        if path.exists():
            return {"pid": pid, **json.loads(path.read_text())}
    raise TimeoutError(f"process {pid} did not say which fixes it runs")


def collect_stacks(scratch: Path, pids: Collection[int]) -> dict[int, str]:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, _STACKS_SIGNAL)
    # A dump has no closing mark to wait for, and takes well under a millisecond.
    time.sleep(0.5)
    return {pid: (scratch / f"{pid}.stacks").read_text(errors="replace") for pid in pids}
