"""What a target of `rankstep stress` makes of the command line, and checks that targets share."""

from __future__ import annotations

import argparse
import difflib
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rankstep.cli.install_hints import require
from rankstep.errors import ExitStatus, UsageError
from rankstep.stress.options import Options

if TYPE_CHECKING:
    from rankstep.stress.display import Display
    from rankstep.stress.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    options: Options
    tested: str
    evidence: str
    execute: Callable[[RunFolder, Display], ExitStatus]


def known_names(words: Sequence[str], scenarios: Collection[str]) -> list[str]:
    for name in (names := [word.lower() for word in words]):
        if name not in scenarios:
            close = difflib.get_close_matches(name, scenarios, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(scenarios)}"
            raise UsageError(f"unknown scenario {name!r}; {hint}")
    return names


def refuse_options(arguments: argparse.Namespace, names: Sequence[str], why: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, False):
            raise UsageError(f"--{name.replace('_', '-')} {why}")


def require_harness(*more: str) -> None:
    """A target imports the harness only after this, because that needs the `stress` extra."""
    if sys.platform != "linux":
        raise UsageError("this command needs Linux")
    require("aiohttp", "psutil", "rich", *more, along_with=["py-spy"])
