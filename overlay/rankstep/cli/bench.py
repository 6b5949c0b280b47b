"""`rankstep bench`."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from rankstep.cli import stress_real, stress_trtllm, stress_vllm
from rankstep.cli.stress_plan import Run, refuse_options, require_harness
from rankstep.cli.values import duration, forward_time, integer, megabytes
from rankstep.errors import ExitStatus, UsageError
from rankstep.patching.engine import all_fixes
from rankstep.patching.settings import read_settings
from rankstep.stress.arms import RECORDS
from rankstep.stress.options import FAST_PAUSE, OVERLAY, STOCK, Options
from rankstep.stress.trtllm.standin.eras import ERAS
from rankstep.stress.vllm.layout import INTERNAL
from rankstep.stress.vllm.real.access import Workload, make_access
from rankstep.stress.vllm.scenarios.bench import BENCH

if TYPE_CHECKING:
    from rankstep.stress.run_folder import RunFolder

SUMMARY = "Measure pauses, first tokens and warm-ups, on stock and with the overlay."
_FORWARD_MS = 20
_MOST_SAMPLES = 10_000
_LAUNCH_OPTIONS = ("node", "address", "update_mb", "timeout")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", type=str.lower, choices=("vllm", "trtllm"), default="vllm")
    add(
        "--samples",
        type=integer(1, _MOST_SAMPLES),
        default=BENCH.default_cycles,
        metavar="N",
        help="for each measure and arm (default: %(default)s; a true p99 takes 100)",
    )
    add(
        "--only",
        type=str.lower,
        choices=(OVERLAY, FAST_PAUSE),
        help="the one arm to set beside stock (default: both)",
    )
    add("--dp", type=integer(2, 4096), metavar="N", help="ranks (default: 2)")
    add("--tp", type=integer(1, 4096), metavar="N", help="the size of tensor parallelism")
    add("--pp", type=integer(1, 4096), metavar="N", help="the number of pipeline stages")
    add("--async-scheduling", action="store_true", help="default: synchronous")
    add("--forward-ms", type=forward_time, metavar="MS", help="of a CPU worker (default: 20)")
    add("--topology", type=str.lower, choices=INTERNAL, help="of the CPU cluster")
    add("--model", metavar="NAME", help="launch vllm serve on GPUs; its arguments follow --")
    add("--cpu-workers", action="store_true", help="launch rankstep's tiny model in that way")
    add("--node", action="append", metavar="WORDS", help="what runs a command on a node; repeat it")
    add("--address", metavar="HOST", help="this machine, as the other nodes reach it")
    add("--update-mb", type=megabytes, metavar="MB", help="the size of the update (default: 64)")
    add("--timeout", type=duration, help="the time after which a real engine counts as hung")
    add("--source", type=Path, metavar="DIR", help="trtllm: run this checkout's autotuner.py")
    add("--era", type=str.lower, choices=ERAS, help="trtllm: run the stand-in of this era")
    add("--seed", type=integer(0, 2**63 - 1), default=0, metavar="N", help="default: 0")
    add("--out", type=Path, metavar="DIR", help="a new or empty folder (default: rankstep-runs/)")
    add("--json", action="store_true", help="print the figures as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    read_settings(all_fixes())
    require_harness("matplotlib")
    if arguments.engine_words and not (arguments.model or arguments.cpu_workers):
        raise UsageError("the words after -- are for --model")
    planned = (_plan_warm_ups if arguments.target == "trtllm" else _plan_pauses)(arguments)

    # Only now, because these need the extras.
    from rankstep.stress.display import progress_display
    from rankstep.stress.run_folder import RunFolder

    folder = RunFolder(arguments.out, planned.options, planned.tested, planned.evidence)
    if arguments.target == "vllm":
        # The arms differ in the first of these. The overlay's are measured with the recorder on.
        for name in ("RANKSTEP_ENABLE", "TLLM_RANKSTEP_ENABLE"):
            os.environ.pop(name, None)
        os.environ["RANKSTEP_DIR"] = str(folder.path / RECORDS)
    with progress_display() as display:
        status: ExitStatus = planned.execute(folder, display)
    for result in folder.results:
        if result.arm == FAST_PAUSE and FAST_PAUSE not in result.fixes:
            reason = (
                f"{FAST_PAUSE} was not on; `RANKSTEP_ENABLE={FAST_PAUSE} rankstep doctor` says why"
            )
            status = folder.finish(status or ExitStatus.INCONCLUSIVE, reason)
    _publish(folder, as_json=arguments.json)
    if status is ExitStatus.BAD_USAGE:
        raise UsageError(folder.conclusion)
    return status


def _plan_pauses(arguments: argparse.Namespace) -> Run:
    refuse_options(arguments, ("source", "era"), "is for --target trtllm")
    forward_ms = _FORWARD_MS if arguments.forward_ms is None else arguments.forward_ms
    options = Options(
        scenarios=(BENCH.name,),
        arms=(STOCK, arguments.only) if arguments.only else (STOCK, OVERLAY, FAST_PAUSE),
        dp=arguments.dp or 2,
        tp=arguments.tp or 1,
        pp=arguments.pp or 1,
        seed=arguments.seed,
        cycles=arguments.samples,
        async_scheduling=arguments.async_scheduling,
        topology=arguments.topology,
        model=arguments.model,
        timeout=arguments.timeout,
        forward_ms=0 if arguments.model else forward_ms,
    )
    if not (arguments.model or arguments.cpu_workers):
        refuse_options(arguments, _LAUNCH_OPTIONS, "is for --model")
        return stress_vllm.plan_cpu_cluster(options)
    refuse_options(arguments, ("topology",), "is for the CPU cluster")
    access = make_access(os.environ.get("VLLM_API_KEY", ""), None, False)
    workload = Workload(arguments.update_mb or stress_real.DEFAULT_MEGABYTES, [], ())
    return stress_real.plan_launch(arguments, options, access, workload)


def _plan_warm_ups(arguments: argparse.Namespace) -> Run:
    for_vllm = ("only", "dp", "pp", "async_scheduling", "forward_ms", "topology", "cpu_workers")
    refuse_options(arguments, (*for_vllm, "model", *_LAUNCH_OPTIONS), "is for --target vllm")
    options = Options(
        scenarios=(BENCH.name,),
        arms=(STOCK, OVERLAY),
        tp=arguments.tp or 1,
        seed=arguments.seed,
        cycles=arguments.samples,
        target="trtllm",
    )
    return stress_trtllm.plan_warm_ups(arguments, options)


def _publish(folder: RunFolder, *, as_json: bool) -> None:
    from rankstep.bench.figures import FORMAT, summarise
    from rankstep.bench.plot import plot_times
    from rankstep.bench.table import print_figures

    figures = summarise(folder.path, folder.options.arms)
    summary = {"format": FORMAT, "run": folder.summary(), "figures": list(map(asdict, figures))}
    (folder.path / "bench.json").write_text(json.dumps(summary, indent=2) + "\n")
    if as_json:
        print(json.dumps(summary, indent=2))
    if not figures:
        return
    ran, picture = _describe(folder), folder.path / "bench.svg"
    plotted = plot_times(figures, ran, picture)
    if not as_json:
        lines = [f"{r.arm}: {finding}" for r in folder.results for finding in r.findings]
        lines += [f"Ran: {ran}", *[f"Plot: {picture}"] * plotted, f"Result: {folder.conclusion}"]
        print_figures(figures, lines)


def _describe(folder: RunFolder) -> str:
    options, facts = folder.options, [folder.results[0].layout]
    if options.target == "vllm":
        facts += ["async scheduling" if options.async_scheduling else "synchronous scheduling"]
        facts += [f"{options.forward_ms} ms a forward"] * bool(options.forward_ms)
    return f"{folder.tested} ({', '.join(facts)}); {folder.evidence}"
