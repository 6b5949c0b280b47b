"""Which hazards an autotuner has, and whether the overlay cures them."""

from __future__ import annotations

from rankstep import boot
from rankstep.engines.trtllm import contract
from rankstep.engines.trtllm.fixes import FIXES
from rankstep.engines.trtllm.hazards import HAZARDS
from rankstep.exposure import (
    HOOK,
    Examination,
    Exposure,
    assess_hazard,
    find_patch,
    unless_unloaded,
)
from rankstep.patching.fix import Need
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.settings import Settings
from rankstep.patching.shapes import Source

_CAVEAT = "The TensorRT-LLM fixes have run on CPUs only, never inside a real engine."


def examine(settings: Settings) -> Examination:
    # TensorRT-LLM has no plugins, so only the hook reaches it.
    source, trigger = Source.installed("tensorrt_llm"), HOOK if boot.is_installed() else None
    plan = unless_unloaded(plan_for_tuner(source, settings), trigger)
    exposures = assess_tuner(source, plan)
    return Examination("TP above 1", trigger, plan, exposures, caveat=_CAVEAT if source else "")


def plan_for_tuner(source: Source | None, settings: Settings) -> list[Decision]:
    return make_plan(FIXES, source, settings) if source else []


def assess_tuner(source: Source | None, plan: list[Decision]) -> list[Exposure]:
    if source is None:
        return []
    # An era means nothing in an autotuner that is not the known one.
    if plan[0].need is not Need.NEEDED:
        return [assess_hazard(hazard, None, plan) for hazard in HAZARDS]
    return [
        assess_hazard(h, find_patch(h, source) or contract.outside(h.era, source), plan)
        for h in HAZARDS
    ]
