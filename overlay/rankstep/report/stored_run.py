"""Reads a run folder of any release, also one whose harness was killed."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rankstep.errors import UsageError
from rankstep.stress import history
from rankstep.stress.checker import check_history

_FORMAT = 1
_NEEDED = ("scenario", "arm", "verdict", "findings", "cycles", "seconds")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    summary: dict[str, Any]
    results: list[dict[str, Any]]

    @property
    def tested(self) -> str:
        return str(self.summary.get("tested") or f"vLLM {self.summary['environment'].get('vllm')}")

    def history_of(self, result: dict[str, Any]) -> Path | None:
        path = self.path / str(result["arm"]) / str(result["scenario"]) / history.FILE_NAME
        return path if path.is_file() and self.path in path.resolve().parents else None


def read_run(folder: Path) -> StoredRun:
    file = folder.expanduser().resolve() / "run.json"
    try:
        summary = json.loads(file.read_bytes())
        if summary["format"] != _FORMAT:
            raise UsageError(
                f"{file} has format {summary['format']!r}; this rankstep reads {_FORMAT}"
            )
        results = [
            {**result, **{key: result[key] for key in _NEEDED}} for result in summary["results"]
        ]
        for key in ("environment", "options"):
            summary[key] = dict(summary[key])
    except OSError as error:
        hint = "name the folder that `rankstep stress` printed"
        raise UsageError(f"cannot read {str(file)!r}: {error.strerror}; {hint}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{str(file)!r} is damaged, or no run of rankstep's: {error!r}") from None
    judged = {(result["arm"], result["scenario"]) for result in results}
    for path in sorted(file.parent.glob(f"*/*/{history.FILE_NAME}")):
        if (path.parts[-3], path.parts[-2]) not in judged and path.stat().st_size:
            results.append(json.loads(json.dumps(asdict(check_history(path)))))
    return StoredRun(file.parent, summary, results)
