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
from rankstep.exposure import Status, find_package, find_trigger, outside_installed, stock_statuses
from rankstep.fixes import FIXES
from rankstep.patching.settings import Mode, read_settings
from rankstep.stress.controls import CONTROLS
from rankstep.stress.layout import TOPOLOGIES
from rankstep.stress.options import DEFAULT_SHRINK_TRIALS, MAX_TP, OVERLAY, STOCK, Options
from rankstep.stress.plan import parse_plan, write_plan
from rankstep.stress.scenarios import SCENARIOS
from rankstep.stress.scenarios.scenario import Scenario

SUMMARY = "Run pause, weight update and resume against real vLLM engines on this machine's CPU."
MAX_RANKS = 8
MAX_CYCLES = 1_000_000
MAX_SECONDS = 24 * 3600
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: a short tour for this vLLM")
    add("--all", action="store_true", help="run every scenario that fits this vLLM and --topology")
    add("--list", action="store_true", help="list scenarios, negative controls and topologies")
    add("--target", choices=["vllm"], default="vllm", help="the engine under test")
    arms = parser.add_mutually_exclusive_group().add_argument
    arms("--stock", action="store_true", help="run without the overlay")
    arms("--compare", action="store_true", help="run stock, then the overlay")
    arms("--control", choices=CONTROLS, help="run a published, incomplete fix in its place")
    add("--dp", type=_integer(2, MAX_RANKS), default=2, metavar="N", help="ranks (default: 2)")
    add("--tp", type=_integer(1, MAX_TP), default=1, metavar="N", help="workers for each rank")
    add("--topology", type=str.lower, choices=TOPOLOGIES, help="default: each scenario's own")
    add("--plan", metavar="STEPS", help="steps for explore to repeat, as a failed one prints them")
    add(
        "--shrink",
        type=_integer(0, 1000),
        default=DEFAULT_SHRINK_TRIALS,
        metavar="N",
        help="trials for shortening a failed explore (default: %(default)s)",
    )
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
        scenarios=_chosen_scenarios(arguments),
        arms=_chosen_arms(arguments, mode),
        dp=arguments.dp,
        seed=arguments.seed,
        cycles=arguments.cycles,
        seconds=arguments.duration,
        async_scheduling=arguments.async_scheduling,
        start_method=arguments.start_method,
        topology=arguments.topology,
        tp=arguments.tp,
        plan=None if arguments.plan is None else write_plan(parse_plan(arguments.plan)),
        shrink_trials=arguments.shrink,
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


def _chosen_scenarios(arguments: argparse.Namespace) -> tuple[str, ...]:
    chosen = [name.lower() for name in arguments.scenarios]
    for name in chosen:
        if name not in SCENARIOS:
            close = difflib.get_close_matches(name, SCENARIOS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"use {', '.join(SCENARIOS)}"
            raise UsageError(f"unknown scenario {name!r}; {hint}")
        if misfit := _misfit(SCENARIOS[name], arguments.topology):
            raise UsageError(f"{name} {misfit}")
    fitting = [name for name, s in SCENARIOS.items() if not _misfit(s, arguments.topology)]
    if arguments.all:
        chosen += fitting
    elif not chosen:
        absent = (Status.FIXED_UPSTREAM, Status.NOT_APPLICABLE)
        idle = {hazard for hazard, status in stock_statuses().items() if status in absent}
        chosen = [name for name in fitting if SCENARIOS[name].by_default and name not in idle]
    if arguments.plan is not None and "explore" not in chosen:
        raise UsageError("--plan is for the scenario explore; name it too")
    return tuple(dict.fromkeys(chosen))


def _misfit(scenario: Scenario, topology: str | None) -> str | None:
    if topology and topology not in scenario.topologies:
        return f"does not run on --topology {topology}; use {', '.join(scenario.topologies)}"
    if scenario.era and (finding := outside_installed(scenario.era)):
        return f"checks a promise that this vLLM does not make: it {finding.reason}"
    return None


def _chosen_arms(arguments: argparse.Namespace, mode: Mode) -> tuple[str, ...]:
    if arguments.compare:
        return (STOCK, OVERLAY)
    if arguments.control:
        return (arguments.control,)
    return (STOCK,) if arguments.stock or not mode.applies_fixes else (OVERLAY,)


def _check_environment(options: Options) -> None:
    if sys.platform != "linux":
        raise UsageError("the CPU cluster needs Linux")
    if missing := [
        name for name in ("aiohttp", "psutil", "rich") if not importlib.util.find_spec(name)
    ]:
        raise UsageError(
            f"stress needs {', '.join(missing)}; "
            "run `pip install '.[stress]'` in rankstep's checkout"
        )
    if find_package("vllm") is None:
        raise UsageError(
            f"vLLM is not installed for {sys.executable}; install it, "
            "or run scripts/first-run, which sets up its own"
        )
    if options.topology == "ray" and not importlib.util.find_spec("ray"):
        raise UsageError("--topology ray needs Ray; run `pip install ray`")
    if options.topology == "hybrid" and (options.dp < 4 or options.dp % 2):
        raise UsageError(f"--topology hybrid needs an even --dp of 4 or more, not {options.dp}")
    if OVERLAY in options.arms and find_trigger() is None:
        raise UsageError("nothing would load the overlay in this Python; install rankstep with pip")


def _print_list(*, as_json: bool) -> None:
    listing = {
        "scenarios": {name: scenario.summary for name, scenario in SCENARIOS.items()},
        "controls": {name: control.summary for name, control in CONTROLS.items()},
        "topologies": TOPOLOGIES,
    }
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    titles = ("Scenarios", "Negative controls (--control)", "Topologies (--topology)")
    for title, key in zip(titles, listing, strict=True):
        print(title)
        for name, summary in listing[key].items():
            print(f"  {name:<26}{summary}")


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
