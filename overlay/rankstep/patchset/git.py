"""Runs git, which does all the work on diffs."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from rankstep.errors import UsageError


class GitFailed(UsageError):
    """A git command that could not run, or that failed."""


def git(folder: Path, *words: str | Path, stdin: str = "", **variables: str) -> str:
    # These would point it at another repository, as they do inside a hook.
    foreign = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {k: v for k, v in os.environ.items() if k not in foreign} | {"LC_ALL": "C"}
    try:
        done = subprocess.run(
            ["git", *map(str, words)],
            cwd=folder,
            env=environment | variables,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except FileNotFoundError:
        raise UsageError("this needs git, which is not on the PATH") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"git {words[0]} failed"]
        raise GitFailed(lines[-1].removeprefix("error: ").removeprefix("fatal: "))
    return done.stdout.rstrip("\n")
