"""TensorRT-LLM's flags of `stress` and `bench`, and the targets that they ask for."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from rankstep.errors import UsageError
from rankstep.exposure import find_package
from rankstep.install_hints import install_command, require
from rankstep.stress.harness import (
    Command,
    Harness,
    refuse_options,
    split_words,
)
from rankstep.stress.options import Options
from rankstep.stress.target import Target
from rankstep.stress.trtllm.controls import CONTROLS
from rankstep.stress.trtllm.scenarios import RUNNABLE, SCENARIOS
from rankstep.stress.trtllm.standin.eras import ERAS
from rankstep.stress.tuning.command import COLUMNS, check_ranks, chosen_scenarios, require_overlay
from rankstep.stress.tuning.grid import LAUNCHERS, MPI_LAUNCHERS

_MODEL_TP = 4


def _add_flags(parser: argparse.ArgumentParser) -> tuple[str, ...]:
    add = parser.add_argument_group("--target trtllm").add_argument
    add("--source", type=Path, metavar="DIR", help="run this checkout's autotuner.py")
    add("--era", type=str.lower, choices=ERAS, help="run the stand-in of this era")
    return "source", "era"


def _stress(arguments: argparse.Namespace, options: Options) -> Target:
    if options.model:
        require_overlay(options)
        return _engine_starts(arguments, options)
    return _warm_ups(arguments, replace(options, scenarios=chosen_scenarios(arguments, SCENARIOS)))


def _warm_ups(arguments: argparse.Namespace, options: Options) -> Target:
    check_ranks(arguments, options)

    from rankstep.stress.trtllm.subject import choose_subject
    from rankstep.stress.tuning.launch import find_mpiexec
    from rankstep.stress.tuning.warm_ups import WarmUpTarget

    if arguments.source:
        refuse_options(arguments, ("era",), "chooses the stand-in, which --source replaces")
    if any(
        RUNNABLE[name].grid_for(options).launcher in MPI_LAUNCHERS for name in options.scenarios
    ):
        # A second MPI would displace the one that an engine brings.
        mpi = [] if find_mpiexec() else ["mpich"]
        instead = ", or use --topology torch"
        require("mpi4py", along_with=mpi, advice=instead)
        if mpi:
            raise UsageError(f"there is no mpiexec; run {install_command(*mpi)}{instead}")
    return WarmUpTarget(options, choose_subject(arguments.source, arguments.era))


def _engine_starts(arguments: argparse.Namespace, options: Options) -> Target:
    from rankstep.stress.trtllm.engine_starts import StartsTarget, engine_arguments, start_command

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
    version = "under --node" if launcher or not package else package.version
    return StartsTarget(options, command, version)


HARNESS = Harness(
    commands={"stress": Command(_add_flags, _stress), "bench": Command(_add_flags, _warm_ups)},
    listing={
        "scenarios": {name: scenario.summary for name, scenario in SCENARIOS.items()},
        "controls": CONTROLS,
        "topologies": LAUNCHERS,
    },
    columns=COLUMNS,
    has_stand_in=True,
)
