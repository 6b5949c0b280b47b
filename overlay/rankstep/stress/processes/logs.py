"""Finds in a log what ended a set of processes."""

from __future__ import annotations

import re
from pathlib import Path

_EXCEPTION_LINE = re.compile(r"(?:^|\] |\) )([A-Za-z_][\w.]*(?:Error|Exception)\b(?::.*)?)$")


def read_from(log: Path, start: int) -> str:
    with log.open("rb") as file:
        file.seek(start)
        return file.read().decode(errors="replace")


def root_cause(log: str) -> str:
    """A front end's own error mostly just points at an engine's."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    refusals = [line for line in lines if "RANKSTEP=strict refuses" in line]
    errors = [(line, match[1]) for line in lines if (match := _EXCEPTION_LINE.search(line))]
    logged = [error for line, error in errors if " ERROR " in line]
    # An early traceback that was not logged as an error is a failed optional import.
    raised = [error for _, error in errors]
    last = [f"its last line is {line[:300]!r}" for line in lines[-1:]]
    return (refusals or logged or raised[-1:] or last or ["it logged no error"])[0]
