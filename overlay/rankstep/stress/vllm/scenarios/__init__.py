"""The scenarios: each `Scenario`, or tuple of them, that a module of this folder holds.

One that forces a hazard has that hazard's id as its name.
"""

import importlib
import pkgutil
from collections.abc import Iterator

from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.stress.vllm.scenarios.scenario import Scenario


def _find() -> Iterator[Scenario]:
    for module in pkgutil.iter_modules(__path__):
        for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values():
            values = value if isinstance(value, tuple) else (value,)
            yield from (each for each in values if isinstance(each, Scenario))


def _order(scenario: Scenario) -> tuple[int, ...]:
    """The catalogue's hazards come first, then the tour's other scenarios; any that kills, last."""
    place = [*(hazard.id for hazard in HAZARDS), scenario.name].index(scenario.name)
    return scenario.kills_group, place, not scenario.by_default, bool(scenario.prefers)


RUNNABLE = {scenario.name: scenario for scenario in sorted(_find(), key=_order)}
SCENARIOS = {name: each for name, each in RUNNABLE.items() if not each.compares_arms}
