"""The targets that `stress` and `bench` ask for with `--target flashinfer`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from rankstep.stress.flashinfer.scenarios import SCENARIOS
from rankstep.stress.harness import Command, Harness, refuse_options
from rankstep.stress.options import Options
from rankstep.stress.target import Target
from rankstep.stress.tuning.command import COLUMNS, check_ranks, chosen_scenarios
from rankstep.stress.tuning.grid import LAUNCHERS


def _stress(arguments: argparse.Namespace, options: Options) -> Target:
    refuse_options(arguments, ("model",), "is not for --target flashinfer, which starts no engine")
    return _warm_ups(arguments, replace(options, scenarios=chosen_scenarios(arguments, SCENARIOS)))


def _warm_ups(arguments: argparse.Namespace, options: Options) -> Target:
    check_ranks(arguments, options)

    from rankstep.stress.flashinfer.subject import InstalledFlashInfer
    from rankstep.stress.tuning.warm_ups import WarmUpTarget

    return WarmUpTarget(options, InstalledFlashInfer())


HARNESS = Harness(
    commands={"stress": Command(lambda _: (), _stress), "bench": Command(lambda _: (), _warm_ups)},
    listing={
        "scenarios": {name: scenario.summary for name, scenario in SCENARIOS.items()},
        "controls": {},
        "topologies": {name: LAUNCHERS[name] for name in ("torch", "ray")},
    },
    columns=COLUMNS,
    has_stand_in=True,
)
