"""What an engine's `command.py` gives `stress` and `bench`, and the checks that they share.

Loading a `command.py` needs no extra. It imports its targets only after `require_harness`.
"""

from __future__ import annotations

import difflib
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rankstep import registry
from rankstep.errors import UsageError
from rankstep.install_hints import require
from rankstep.stress.options import DEFAULT_ENGINE, Options
from rankstep.stress.target import Target
from rankstep.stress.values import MAX_SIZE, duration, integer
from rankstep.stress.verdict import Result


@dataclass(frozen=True)
class Command:
    """An engine's share of one command."""

    # Adds its flags, and returns the names of those that another engine has to refuse.
    add_flags: Callable[[ArgumentParser], Sequence[str]]
    # The options hold what the shared flags say.
    make_target: Callable[[Namespace, Options], Target]


@dataclass(frozen=True)
class Harness:
    """All that the commands know of an engine."""

    commands: Mapping[str, Command]
    # The summaries of its `scenarios`, `controls` and `topologies`, by name.
    listing: Mapping[str, Mapping[str, str]]
    # Those of the closing table, by heading.
    columns: Mapping[str, Callable[[Result], object]]
    # Whether a stand-in may have run. Then the table has the outcomes, and the result names it.
    has_stand_in: bool = False
    # From the flags of `stress`, the targets of `prove`: one for its tests, one for its benchmark.
    prove: Callable[[Namespace, Options], tuple[Target, Target]] | None = None
    # Is given the folder of a benchmark that is about to run.
    prepare_bench: Callable[[Path], None] = lambda _: None
    # What the caption of a benchmark says beside the layout.
    bench_facts: Callable[[Options], list[str]] = lambda _: []


def load_harness(engine: str) -> Harness:
    harness: Harness = registry.load(engine, "command", within="stress").HARNESS
    return harness


def add_shared_flags(parser: ArgumentParser, command: str) -> None:
    """Those that all these commands have, and then each engine's."""
    engines = [name for name in registry.ENGINES if command in load_harness(name).commands]
    add = parser.add_argument
    add("--target", type=str.lower, choices=engines, default=DEFAULT_ENGINE, help="the engine")
    add("--tp", type=integer(1, MAX_SIZE), metavar="N", help="the size of tensor parallelism")
    add("--seed", type=integer(0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    add("--node", action="append", metavar="WORDS", help="what runs a command on a node; repeat it")
    add("--timeout", type=duration, help="the time after which a real engine counts as hung")
    if command != "qualify":
        add(
            "--out",
            type=Path,
            metavar="DIR",
            help="a new or empty folder (default: rankstep-runs/)",
        )
    flags = {name: load_harness(name).commands[command].add_flags(parser) for name in engines}
    parser.set_defaults(flags_by_engine=flags)


def make_target(command: str, arguments: Namespace, options: Options) -> Target:
    options = with_shared_flags(arguments, options)
    return load_harness(arguments.target).commands[command].make_target(arguments, options)


def with_shared_flags(arguments: Namespace, options: Options) -> Options:
    for engine, flags in arguments.flags_by_engine.items():
        if engine != arguments.target:
            refuse_options(arguments, flags, f"is for --target {engine}")
    options = replace(options, target=arguments.target, timeout=arguments.timeout)
    return replace(options, tp=arguments.tp or 1, seed=arguments.seed)


def known_names(words: Sequence[str], scenarios: Collection[str]) -> list[str]:
    for name in (names := [word.lower() for word in words]):
        if name not in scenarios:
            close = difflib.get_close_matches(name, scenarios, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(scenarios)}"
            raise UsageError(f"unknown scenario {name!r}; {hint}")
    return names


def refuse_options(arguments: Namespace, names: Sequence[str], why: str) -> None:
    for name in names:
        if getattr(arguments, name) not in (None, False):
            raise UsageError(f"--{name.replace('_', '-')} {why}")


def split_words(option: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{option} {text!r}: {str(error).lower()}") from None


def require_harness(*more: str) -> None:
    if sys.platform != "linux":
        raise UsageError("this command needs Linux")
    require("aiohttp", "psutil", "rich", *more, along_with=["py-spy"])
