"""Commands and all that they start, even in sessions of their own, as MPI's launchers make."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from rankstep.errors import UsageError
from rankstep.stress.processes import confinement
from rankstep.stress.processes.logs import read_from, root_cause

_LOG_BYTES = 4 * 2**20


class ProcessTree:
    """Only one may live at a time: the orphans that this process adopts are taken to be its."""

    def __init__(
        self,
        commands: Sequence[Sequence[str]],
        folder: Path | None,
        environment: Mapping[str, str],
        log: Path | None,
    ) -> None:
        """Without a `log` they write where this process does."""
        confinement.adopt_orphans()
        self._strangers = set(psutil.Process().children(recursive=True))
        self._roots: list[subprocess.Popen[bytes]] = []
        self.log = log or Path(os.devnull)
        with log.open("ab") if log else contextlib.nullcontext() as output:
            self._log_start = output.tell() if output else 0
            for command in commands:
                try:
                    root = subprocess.Popen(
                        command,
                        cwd=folder,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        start_new_session=True,
                        preexec_fn=confinement.end_with_parent,
                    )
                except OSError as error:
                    self.close()
                    raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from None
                self._roots.append(root)

    @property
    def exit_status(self) -> int | None:
        """That of the first command that has ended."""
        return next((root.returncode for root in self._roots if root.poll() is not None), None)

    def alive(self) -> bool:
        return self.exit_status is None

    def has(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            return (
                process.status() != psutil.STATUS_ZOMBIE and psutil.Process() in process.parents()
            )
        return False

    def cause_of_death(self) -> str:
        start = max(self._log_start, self.log.stat().st_size - _LOG_BYTES)
        return f"{root_cause(read_from(self.log, start))} (see {self.log})"

    def wait(self, seconds: float) -> None:
        """For the commands to end by themselves."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(root.poll() is None for root in self._roots):
            time.sleep(0.05)

    def close(self, grace_seconds: float = 0) -> None:
        # A second Ctrl-C waits until this is done.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            if grace_seconds:
                for root in self._roots:
                    root.terminate()
                psutil.wait_procs(self._members(), timeout=grace_seconds)
            for _ in range(10):
                if not (members := self._members()):
                    break
                for member in members:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                psutil.wait_procs(members, timeout=1)
            for root in self._roots:
                root.poll()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _members(self) -> list[psutil.Process]:
        return [p for p in psutil.Process().children(recursive=True) if p not in self._strangers]
