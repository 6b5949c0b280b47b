"""A command and all that it starts, even in sessions of their own, as MPI's launchers make."""

from __future__ import annotations

import contextlib
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from rankstep.stress.cpu import confinement


class ProcessTree:
    """Only one may live at a time: the orphans that this process adopts are taken to be its."""

    def __init__(
        self, command: Sequence[str], folder: Path | None, environment: Mapping[str, str], log: Path
    ) -> None:
        confinement.adopt_orphans()
        self._strangers = set(psutil.Process().children(recursive=True))
        with log.open("ab") as output:
            self._root = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=confinement.die_with_parent,
            )

    @property
    def exit_status(self) -> int | None:
        return self._root.poll()

    def alive(self) -> bool:
        return self.exit_status is None

    def has(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            return (
                process.status() != psutil.STATUS_ZOMBIE and psutil.Process() in process.parents()
            )
        return False

    def members(self) -> list[psutil.Process]:
        return [p for p in psutil.Process().children(recursive=True) if p not in self._strangers]

    def close(self) -> None:
        # A second Ctrl-C waits until this is done.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            for _ in range(10):
                members = self.members()
                for member in members:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                self._root.wait()
                psutil.wait_procs(members, timeout=1)
                if not members:
                    break
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
