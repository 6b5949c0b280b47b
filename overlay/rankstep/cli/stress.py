"""`rankstep stress`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from rankstep.cli import stress_real, stress_trtllm, stress_vllm
from rankstep.cli.install_hints import require
from rankstep.cli.values import duration, forward_time, integer
from rankstep.errors import ExitStatus, UsageError
from rankstep.patching.engine import all_fixes
from rankstep.patching.settings import Mode, read_settings
from rankstep.stress.options import DEFAULT_SHRINK_TRIALS, OVERLAY, STOCK, Options
from rankstep.stress.trtllm.standin.eras import ERAS

SUMMARY = "Bring the hangs about on real processes, on stock and with the overlay."
MAX_CYCLES = 1_000_000
_MAX_SIZE = 4096
_TARGETS = {"vllm": stress_vllm, "trtllm": stress_trtllm}
_TITLES = {
    "scenarios": "Scenarios",
    "controls": "Negative controls (--control)",
    "topologies": "Topologies (--topology)",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "scenarios",
        nargs="*",
        metavar="SCENARIO",
        help="default: a short tour for this vLLM; all for trtllm",
    )
    add("--all", action="store_true", help="run every scenario that fits this vLLM and --topology")
    add("--list", action="store_true", help="list scenarios, negative controls and topologies")
    add("--target", type=str.lower, choices=_TARGETS, default="vllm", help="the engine under test")
    arms = parser.add_mutually_exclusive_group().add_argument
    arms("--stock", action="store_true", help="run without the overlay")
    arms("--compare", action="store_true", help="run stock, then the overlay")
    arms(
        "--control",
        type=str.lower,
        metavar="NAME",
        help="run a published, incomplete fix in its place",
    )
    add("--dp", type=integer(1, _MAX_SIZE), metavar="N", help="ranks (default: 2)")
    add("--tp", type=integer(1, _MAX_SIZE), metavar="N", help="the size of tensor parallelism")
    add("--pp", type=integer(1, _MAX_SIZE), metavar="N", help="vllm: the number of pipeline stages")
    add("--forward-ms", type=forward_time, metavar="MS", help="added to a CPU worker's forward")
    add("--topology", type=str.lower, metavar="NAME", help="default: each scenario's own")
    add("--plan", metavar="STEPS", help="steps for explore or differential to repeat")
    add(
        "--shrink",
        type=integer(0, 1000),
        default=DEFAULT_SHRINK_TRIALS,
        metavar="N",
        help="trials for shortening a failed explore (default: %(default)s)",
    )
    add("--seed", type=integer(0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--cycles", type=integer(1, MAX_CYCLES), metavar="N", help="cycles for each scenario")
    length("--duration", type=duration, help="time for each scenario, such as 90s or 10m")
    add(
        "--async-scheduling",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="vLLM's async scheduling, which is on unless turned off",
    )
    add("--start-method", choices=["fork", "spawn"], default="fork", help="default: fork")
    add("--source", type=Path, metavar="DIR", help="trtllm: run this checkout's autotuner.py")
    add("--era", type=str.lower, choices=ERAS, help="trtllm: run the stand-in of this era")
    add("--model", metavar="NAME", help="start real engines; their arguments follow --")
    add("--timeout", type=duration, help="the time after which a real engine counts as hung")
    add("--record", action="store_true", help="keep the ranks' records, and diagnose each hang")
    add("--out", type=Path, metavar="DIR", help="a new or empty folder (default: rankstep-runs/)")
    add("--json", action="store_true", help="print the results as JSON")
    stress_real.configure(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    mode, target = read_settings(all_fixes()).mode, _TARGETS[arguments.target]
    if arguments.list:
        _print_list(target.LISTING, as_json=arguments.json)
        return ExitStatus.HOLDS
    for option, kind in (("control", "controls"), ("topology", "topologies")):
        if (value := getattr(arguments, option)) not in (None, *target.LISTING[kind]):
            choices = ", ".join(target.LISTING[kind])
            raise UsageError(f"--{option}: invalid choice {value!r}; use {choices}")
    if arguments.topology == "ray":
        require("ray")
    if not (arguments.model or arguments.cpu_workers):
        arguments.scenarios += arguments.engine_words
    options = Options(
        scenarios=(),
        arms=_chosen_arms(arguments, mode),
        dp=arguments.dp or 2,
        seed=arguments.seed,
        cycles=arguments.cycles,
        seconds=arguments.duration,
        async_scheduling=arguments.async_scheduling,
        start_method=arguments.start_method,
        topology=arguments.topology,
        tp=arguments.tp or 1,
        shrink_trials=arguments.shrink,
        target=arguments.target,
        model=arguments.model,
        record=arguments.record,
        timeout=arguments.timeout,
        pp=arguments.pp or 1,
        forward_ms=arguments.forward_ms or 0,
    )
    planned = target.plan(arguments, options)

    # Only now, because these need the `stress` extra.
    from rankstep.stress.display import print_results, progress_display
    from rankstep.stress.run_folder import RunFolder

    folder = RunFolder(arguments.out, planned.options, planned.tested, planned.evidence)
    with progress_display() as display:
        status: ExitStatus = planned.execute(folder, display)
    if arguments.json:
        print(json.dumps(folder.summary(), indent=2))
    elif folder.results:
        print_results(folder)
    if status is ExitStatus.BAD_USAGE:
        raise UsageError(folder.conclusion)
    return status


def _chosen_arms(arguments: argparse.Namespace, mode: Mode) -> tuple[str, ...]:
    if arguments.compare:
        return (STOCK, OVERLAY)
    if arguments.control:
        return (arguments.control,)
    return (STOCK,) if arguments.stock or not mode.applies_fixes else (OVERLAY,)


def _print_list(listing: dict[str, dict[str, str]], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    for key, title in _TITLES.items():
        print(title)
        for name, summary in listing[key].items():
            print(f"  {name:<26}{summary}")
