"""`rankstep stress` for vLLM on this machine's CPU."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from rankstep.cli import stress_real
from rankstep.cli.install_hints import NO_HOOK, install_command
from rankstep.cli.stress_plan import Run, known_names, refuse_options, require_harness
from rankstep.engines.vllm.exposure import find_trigger, outside_installed, stock_statuses
from rankstep.errors import UsageError
from rankstep.exposure import Status, find_package
from rankstep.stress.options import MAX_PP, MAX_RANKS, MAX_TP, OVERLAY, Options
from rankstep.stress.vllm.controls import CONTROLS
from rankstep.stress.vllm.differential.steps import parse_steps
from rankstep.stress.vllm.layout import TOPOLOGIES
from rankstep.stress.vllm.plan import parse_plan, write_plan
from rankstep.stress.vllm.scenarios import SCENARIOS
from rankstep.stress.vllm.scenarios.differential import DIFFERENTIAL
from rankstep.stress.vllm.scenarios.scenario import Scenario

_OFFERED = SCENARIOS | {DIFFERENTIAL.name: DIFFERENTIAL}
LISTING = {
    "scenarios": {name: scenario.summary for name, scenario in _OFFERED.items()},
    "controls": {name: control.summary for name, control in CONTROLS.items()},
    "topologies": TOPOLOGIES,
}


def plan(arguments: argparse.Namespace, options: Options) -> Run:
    refuse_options(arguments, ("source", "era"), "is for --target trtllm")
    if arguments.model or arguments.url or arguments.cpu_workers:
        return stress_real.plan(arguments, options)
    real = (*stress_real.OPTIONS, *stress_real.LAUNCH_OPTIONS, "timeout")
    refuse_options(arguments, real, "is for --model or --url")
    chosen = _chosen_scenarios(arguments)
    if DIFFERENTIAL.name in chosen and (arguments.duration or not arguments.compare):
        raise UsageError("differential needs --compare, and takes --cycles but no --duration")
    steps = None if arguments.plan is None else _checked_plan(arguments.plan, chosen)
    return plan_cpu_cluster(replace(options, scenarios=chosen, plan=steps))


def _checked_plan(text: str, chosen: tuple[str, ...]) -> str:
    if ("explore" in chosen) == (DIFFERENTIAL.name in chosen):
        raise UsageError("--plan is for the scenario explore or differential; name one of them")
    if "explore" in chosen:
        return write_plan(parse_plan(text))
    return ",".join(step.text for step in parse_steps(text))


def plan_cpu_cluster(options: Options) -> Run:
    if not 2 <= options.dp <= MAX_RANKS:
        raise UsageError(f"--dp must be from 2 to {MAX_RANKS} on the CPU cluster, not {options.dp}")
    if options.tp > MAX_TP:
        raise UsageError(f"--tp must be from 1 to {MAX_TP} on the CPU cluster, not {options.tp}")
    if options.pp > MAX_PP:
        raise UsageError(f"--pp must be from 1 to {MAX_PP} on the CPU cluster, not {options.pp}")
    _check_environment(options)

    from rankstep.stress.run_folder import EVIDENCE
    from rankstep.stress.runner import run_stress

    return Run(options, "", EVIDENCE, lambda folder, display: run_stress(options, folder, display))


def _chosen_scenarios(arguments: argparse.Namespace) -> tuple[str, ...]:
    chosen = known_names(arguments.scenarios, _OFFERED)
    for name in chosen:
        if misfit := _misfit(_OFFERED[name], arguments.topology):
            raise UsageError(f"{name} {misfit}")
    fitting = [name for name, s in SCENARIOS.items() if not _misfit(s, arguments.topology)]
    if arguments.all:
        chosen += fitting
    elif not chosen:
        absent = (Status.FIXED_UPSTREAM, Status.NOT_APPLICABLE)
        idle = {hazard for hazard, status in stock_statuses().items() if status in absent}
        chosen = [name for name in fitting if SCENARIOS[name].by_default and name not in idle]
    return tuple(dict.fromkeys(chosen))


def _misfit(scenario: Scenario, topology: str | None) -> str | None:
    if topology and topology not in scenario.topologies:
        return f"does not run on --topology {topology}; use {', '.join(scenario.topologies)}"
    if scenario.era and (finding := outside_installed(scenario.era)):
        return f"checks a promise that this vLLM does not make: it {finding.reason}"
    return None


def _check_environment(options: Options) -> None:
    require_harness()
    if find_package("vllm") is None:
        raise UsageError(
            f"vLLM is not installed for {sys.executable}; use rankstep in the environment "
            f"of your engines, or run {install_command('vllm')}"
        )
    if options.topology == "hybrid" and (options.dp < 4 or options.dp % 2):
        raise UsageError(f"--topology hybrid needs an even --dp of 4 or more, not {options.dp}")
    if OVERLAY in options.arms and find_trigger() is None:
        raise UsageError(NO_HOOK)
