"""The folder of a stress run. `run.json` is whole at every moment."""

from __future__ import annotations

import json
import os
import platform
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rankstep import __version__, registry
from rankstep.errors import ExitStatus, UsageError
from rankstep.exposure import find_package
from rankstep.stress import history
from rankstep.stress.options import Options
from rankstep.stress.verdict import Result

FORMAT = 1
_UNFINISHED = "still running, or killed"


class RunFolder:
    """The folder of the run that is under way."""

    def __init__(self, path: Path | None, options: Options, tested: str, evidence: str) -> None:
        self.options, self.tested, self.evidence = options, tested, evidence
        self.results: list[Result] = []
        self.exit_status: ExitStatus | None = None
        self.conclusion = _UNFINISHED
        # In what state a server that was already running has been left.
        self.aftermath = ""
        self._started = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        packages = {name: find_package(name) for name in (*registry.PACKAGES.values(), "torch")}
        self.environment = {
            "rankstep": __version__,
            **{name: package and package.version for name, package in packages.items()},
            "python": platform.python_version(),
            "cpus": len(os.sched_getaffinity(0)),
        }
        try:
            self.path = _claim(path)
            self.save()
        except OSError as error:
            where = path or "./rankstep-runs"
            raise UsageError(
                f"cannot write the run folder {str(where)!r}: {error.strerror}; give another --out"
            ) from None

    def new_history(self, arm: str, scenario: str) -> Path:
        path = self.path / arm / scenario / history.FILE_NAME
        path.parent.mkdir(parents=True)
        path.touch()
        return path

    def new_arm_folder(self, arm: str) -> Path:
        (self.path / arm).mkdir()
        return self.path / arm

    def add(self, result: Result) -> None:
        self.results.append(result)
        self.save()

    def add_replay(self, command: str) -> None:
        self.add(replace(self.results.pop(), replay=command))

    def finish(self, exit_status: ExitStatus, conclusion: str) -> ExitStatus:
        self.exit_status = exit_status
        self.conclusion = "; ".join(filter(None, (conclusion, self.aftermath)))
        self.save()
        return exit_status

    def reopen(self) -> None:
        """For a run that has a further part."""
        self.exit_status, self.conclusion = None, _UNFINISHED
        self.save()

    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "folder": str(self.path),
            "started": self._started,
            "environment": self.environment,
            "tested": self.tested,
            "evidence": self.evidence,
            "options": asdict(self.options),
            "results": [asdict(result) for result in self.results],
            "conclusion": self.conclusion,
            "exit_status": self.exit_status,
        }

    def save(self) -> None:
        draft = self.path / "run.json.new"
        draft.write_text(json.dumps(self.summary(), indent=2) + "\n")
        draft.replace(self.path / "run.json")


def _claim(path: Path | None) -> Path:
    if path is None:
        runs = Path("rankstep-runs").absolute()
        runs.mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs))
    path = path.expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    if any(path.iterdir()):
        raise UsageError(f"--out {str(path)!r} is not empty; name a new or empty folder")
    return path
