"""What the autotuners' commands have in common."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection

from rankstep import boot
from rankstep.errors import UsageError
from rankstep.install_hints import NO_HOOK, require
from rankstep.stress.harness import known_names, refuse_options, require_harness
from rankstep.stress.options import OVERLAY, Options
from rankstep.stress.tuning.grid import MAX_TP
from rankstep.stress.verdict import Result

COLUMNS: dict[str, Callable[[Result], object]] = {
    "cycles": lambda result: result.cycles,
    "ran on": lambda result: result.tested,
    "": lambda result: result.outcome,
}


def chosen_scenarios(arguments: argparse.Namespace, scenarios: Collection[str]) -> tuple[str, ...]:
    names = known_names(arguments.scenarios + arguments.engine_words, scenarios)
    return tuple(dict.fromkeys([*names, *(scenarios if arguments.all or not names else ())]))


def require_overlay(options: Options) -> None:
    require_harness()
    if OVERLAY in options.arms and not boot.is_installed():
        raise UsageError(NO_HOOK)


def check_ranks(arguments: argparse.Namespace, options: Options) -> None:
    """Refuse what ranks that run scripted warm-ups cannot do."""
    require_overlay(options)
    if arguments.tp not in (None, *range(2, MAX_TP + 1)):
        raise UsageError(f"--tp must be from 2 to {MAX_TP} for these scenarios, not {arguments.tp}")
    refuse_options(arguments, ("node", "timeout"), "is for --model")
    require("torch", "numpy", advice="; a CPU build will do")
