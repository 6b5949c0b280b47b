"""Which hazards the installed vLLM has, and whether the overlay cures them."""

from __future__ import annotations

import contextlib
import importlib.metadata
from dataclasses import asdict, replace

from rankstep import boot
from rankstep.engines.vllm.eras import outside
from rankstep.engines.vllm.fixes import FIXES
from rankstep.engines.vllm.fixes.revision import REVISION
from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.engines.vllm.rehearsal import Rehearsal, rehearse
from rankstep.engines.vllm.their_plugins import GENERAL, is_allowed
from rankstep.exposure import (
    HOOK,
    Examination,
    Exposure,
    Status,
    assess_hazard,
    find_patch,
    unless_unloaded,
)
from rankstep.hazards import Era
from rankstep.patching.fix import Assessment, Need
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.settings import Mode, Settings
from rankstep.patching.shapes import Source, UnreadableSource


def examine(settings: Settings) -> Examination:
    trigger = find_trigger()
    plan = unless_unloaded(plan_for_install(settings), trigger)
    rehearsal = rehearse() if any(decision.apply for decision in plan) else Rehearsal()
    plan = [_beside_plugins(decision, rehearsal) for decision in plan]
    plugins = "; ".join(filter(None, (", ".join(rehearsal.names), rehearsal.overruling)))
    return Examination(
        scope="MoE models with data parallelism",
        trigger=trigger,
        plan=plan,
        exposures=assess(plan),
        in_doubt=list(rehearsal.in_doubt),
        fields={"protocol": REVISION, "plugins": asdict(rehearsal)},
        headers={"vLLM plugins": plugins} if plugins else {},
    )


def find_trigger() -> str | None:
    """What would load the overlay into a vLLM started by this Python."""
    if boot.is_installed():
        return HOOK
    plugins = importlib.metadata.entry_points(group=GENERAL).names
    return "vLLM plugin" if "rankstep" in plugins and is_allowed("rankstep") else None


def plan_for_install(settings: Settings) -> list[Decision]:
    source = Source.installed("vllm")
    return make_plan(FIXES, source, settings) if source else []


def assess(plan: list[Decision]) -> list[Exposure]:
    source = Source.installed("vllm")
    if source is None:
        return []
    return [
        assess_hazard(h, find_patch(h, source) or outside_installed(h.era, source), plan)
        for h in HAZARDS
    ]


def stock_statuses() -> dict[str, Status]:
    return {e.hazard.id: e.status for e in assess(plan_for_install(Settings(Mode.OFF)))}


def outside_installed(era: Era, source: Source | None = None) -> Assessment | None:
    # The plan's findings say so where the source cannot be read.
    with contextlib.suppress(UnreadableSource):
        if source := source or Source.installed("vllm"):
            return outside(era, source)
    return None


def _beside_plugins(decision: Decision, rehearsal: Rehearsal) -> Decision:
    name = decision.fix.name
    if decision.apply and name in rehearsal.lost:
        return replace(decision, need=Need.NEEDED, apply=False, reason=rehearsal.lost[name])
    if decision.apply and name in rehearsal.in_doubt:
        return replace(decision, need=Need.UNKNOWN, apply=False, reason=rehearsal.in_doubt[name])
    return decision
