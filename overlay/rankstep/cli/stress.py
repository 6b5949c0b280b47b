"""`rankstep stress`."""

from __future__ import annotations

import argparse
import difflib
import importlib.util
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

from rankstep.errors import ExitStatus, UsageError
from rankstep.exposure import Status, find_package, find_trigger, stock_statuses
from rankstep.fixes import FIXES
from rankstep.patching.settings import Mode, read_settings
from rankstep.stress.controls import CONTROLS
from rankstep.stress.options import OVERLAY, STOCK, Options
from rankstep.stress.scenarios import SCENARIOS

SUMMARY = "Run pause, weight update and resume against real vLLM engines on this machine's CPU."
MAX_RANKS = 8
MAX_CYCLES = 1_000_000
MAX_SECONDS = 24 * 3600
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: those for this vLLM's hazards")
    add("--all", action="store_true", help="run every scenario, whatever hazards this vLLM has")
    add("--list", action="store_true", help="list the scenarios and negative controls")
    add("--target", choices=["vllm"], default="vllm", help="the engine under test")
    arms = parser.add_mutually_exclusive_group().add_argument
    arms("--stock", action="store_true", help="run without the overlay")
    arms("--compare", action="store_true", help="run stock, then the overlay")
    arms("--control", choices=CONTROLS, help="run a published, incomplete fix in its place")
    add("--dp", type=_integer(2, MAX_RANKS), default=2, metavar="N", help="ranks (default: 2)")
    add("--seed", type=_integer(0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--cycles", type=_integer(1, MAX_CYCLES), metavar="N", help="cycles for each scenario")
    length("--duration", type=_duration, help="time for each scenario, such as 90s or 10m")
    add(
        "--async-scheduling",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="vLLM's async scheduling, which is on unless turned off",
    )
    add("--start-method", choices=["fork", "spawn"], default="fork", help="default: fork")
    add("--out", type=Path, metavar="DIR", help="a new or empty folder (default: rankstep-runs/)")
    add("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    mode = read_settings(FIXES).mode
    if arguments.list:
        _print_list(as_json=arguments.json)
        return ExitStatus.HOLDS
    options = Options(
        scenarios=_chosen_scenarios([*arguments.scenarios, *(SCENARIOS if arguments.all else ())]),
        arms=_chosen_arms(arguments, mode),
        dp=arguments.dp,
        seed=arguments.seed,
        cycles=arguments.cycles,
        seconds=arguments.duration,
        async_scheduling=arguments.async_scheduling,
        start_method=arguments.start_method,
    )
    _check_environment(options)

    # Only now, because these need the `stress` extra.
    from rankstep.stress.display import print_results, progress_display
    from rankstep.stress.run_folder import RunFolder
    from rankstep.stress.runner import run_stress

    folder = RunFolder(arguments.out, options)
    with progress_display() as display:
        status = run_stress(options, folder, display)
    if arguments.json:
        print(json.dumps(folder.summary(), indent=2))
    elif folder.results:
        print_results(folder)
    if status is ExitStatus.BAD_USAGE:
        raise UsageError(folder.conclusion)
    return status


def _chosen_scenarios(names: list[str]) -> tuple[str, ...]:
    chosen = tuple(dict.fromkeys(name.lower() for name in names))
    for name in chosen:
        if name not in SCENARIOS:
            close = difflib.get_close_matches(name, SCENARIOS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(SCENARIOS)}"
            raise UsageError(f"unknown scenario {name!r}; {hint}")
    if chosen:
        return chosen
    absent = (Status.FIXED_UPSTREAM, Status.NOT_APPLICABLE)
    idle = {hazard for hazard, status in stock_statuses().items() if status in absent}
    return tuple(name for name, s in SCENARIOS.items() if (s.companion_of or name) not in idle)


def _chosen_arms(arguments: argparse.Namespace, mode: Mode) -> tuple[str, ...]:
    if arguments.compare:
        return (STOCK, OVERLAY)
    if arguments.control:
        return (arguments.control,)
    return (STOCK,) if arguments.stock or not mode.applies_fixes else (OVERLAY,)


def _check_environment(options: Options) -> None:
    if sys.platform != "linux":
        raise UsageError("the CPU cluster needs Linux")
    if missing := [name for name in ("psutil", "rich") if not importlib.util.find_spec(name)]:
        raise UsageError(
            f"stress needs {' and '.join(missing)}; "
            "run `pip install '.[stress]'` in rankstep's checkout"
        )
    if find_package("vllm") is None:
        raise UsageError(
            f"vLLM is not installed for {sys.executable}; install it, "
            "or run scripts/first-run, which sets up its own"
        )
    if OVERLAY in options.arms and find_trigger() is None:
        raise UsageError("nothing would load the overlay in this Python; install rankstep with pip")


def _print_list(*, as_json: bool) -> None:
    listing = {
        "scenarios": {name: scenario.summary for name, scenario in SCENARIOS.items()},
        "controls": {name: control.summary for name, control in CONTROLS.items()},
    }
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    for title, key in (("Scenarios", "scenarios"), ("Negative controls (--control)", "controls")):
        print(title)
        for name, summary in listing[key].items():
            print(f"  {name:<22}{summary}")


def _integer(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"\d{1,20}", text.strip()) and lowest <= int(text) <= highest:
            return int(text)
        raise argparse.ArgumentTypeError(
            f"must be a whole number from {lowest} to {highest}, not {text!r}"
        )

    return parse


def _duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smh]?)", text.strip().lower())
    seconds = float(match[1]) * _SECONDS_IN[match[2]] if match else 0
    if not 0 < seconds <= MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"must be like 90s or 10m, and at most 24h, not {text!r}")
    return seconds
