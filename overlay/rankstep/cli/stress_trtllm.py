"""`rankstep stress --target trtllm`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from rankstep import boot
from rankstep.cli.install_hints import NO_HOOK, install_command, require
from rankstep.cli.stress_plan import Run, known_names, refuse_options, require_harness
from rankstep.cli.stress_real import OPTIONS, split_words
from rankstep.errors import ExitStatus, UsageError
from rankstep.exposure import find_package
from rankstep.stress.options import OVERLAY, Options
from rankstep.stress.trtllm.controls import CONTROLS
from rankstep.stress.trtllm.grid import LAUNCHERS, MAX_TP, MPI_LAUNCHERS
from rankstep.stress.trtllm.scenarios import RUNNABLE, SCENARIOS

LISTING = {
    "scenarios": {name: scenario.summary for name, scenario in SCENARIOS.items()},
    "controls": CONTROLS,
    "topologies": LAUNCHERS,
}
_MODEL_TP = 4


def plan(arguments: argparse.Namespace, options: Options) -> Run:
    refuse_options(
        arguments,
        ("plan", "dp", "pp", "forward_ms", "address", "cpu_workers", *OPTIONS),
        "is for --target vllm",
    )
    require_harness()
    if OVERLAY in options.arms and not boot.is_installed():
        raise UsageError(NO_HOOK)
    if options.model:
        return _engine_starts(arguments, options)
    names = known_names(arguments.scenarios, SCENARIOS)
    names += list(SCENARIOS) if arguments.all or not names else []
    return plan_warm_ups(arguments, replace(options, scenarios=tuple(dict.fromkeys(names))))


def plan_warm_ups(arguments: argparse.Namespace, options: Options) -> Run:
    from rankstep.stress.runner import run_arms
    from rankstep.stress.trtllm.launch import find_mpiexec
    from rankstep.stress.trtllm.runner import run_arm
    from rankstep.stress.trtllm.subject import choose_subject

    if arguments.tp not in (None, *range(2, MAX_TP + 1)):
        raise UsageError(f"--tp must be from 2 to {MAX_TP} for these scenarios, not {arguments.tp}")
    refuse_options(arguments, ("node", "timeout"), "is for --model")
    if arguments.source:
        refuse_options(arguments, ("era",), "chooses the stand-in, which --source replaces")
    require("torch", "numpy", advice="; a CPU build will do")
    if any(
        RUNNABLE[name].grid_for(options).launcher in MPI_LAUNCHERS for name in options.scenarios
    ):
        # A second MPI would displace the one that an engine brings.
        mpi = [] if find_mpiexec() else ["mpich"]
        instead = ", or use --topology torch"
        require("mpi4py", along_with=mpi, advice=instead)
        if mpi:
            raise UsageError(f"there is no mpiexec; run {install_command(*mpi)}{instead}")
    subject = choose_subject(arguments.source, arguments.era)
    exposed = subject.exposed_on_stock()
    return Run(
        options,
        subject.label,
        subject.evidence,
        lambda folder, display: run_arms(
            folder, lambda arm: run_arm(arm, folder, display, subject), exposed
        ),
    )


def _engine_starts(arguments: argparse.Namespace, options: Options) -> Run:
    from rankstep.stress.display import Display
    from rankstep.stress.run_folder import RunFolder
    from rankstep.stress.runner import run_arms
    from rankstep.stress.trtllm.engine_starts import (
        STARTS,
        engine_arguments,
        run_arm,
        start_command,
    )

    others = ("source", "era", "control", "topology", "duration", "all")
    refuse_options(arguments, others, "does not go with --model, which starts whole engines")
    if arguments.scenarios:
        raise UsageError("--model starts whole engines, and takes no scenario")
    keywords = engine_arguments(arguments.model, arguments.tp or _MODEL_TP, arguments.engine_words)
    if arguments.node and arguments.node[1:]:
        raise UsageError("give --node once: the words that start all of the engine's MPI ranks")
    launcher = split_words("--node", "".join(arguments.node or ()))
    command, package = start_command(keywords, launcher), find_package("tensorrt_llm")
    if package is None and not launcher:
        raise UsageError("--model needs TensorRT-LLM, which this Python does not have")

    def execute(folder: RunFolder, display: Display) -> ExitStatus:
        return run_arms(folder, lambda arm: run_arm(arm, folder, display, command), ())

    version = "under --node" if launcher or not package else package.version
    evidence = "whole starts of the installed engine, each to its first token"
    return Run(replace(options, scenarios=STARTS), f"TensorRT-LLM {version}", evidence, execute)
