"""Which hazards the installed vLLM has, and whether the overlay cures them."""

from __future__ import annotations

import contextlib
import importlib.metadata
from dataclasses import asdict, replace

from rankstep import boot
from rankstep.engines.vllm.engine import ENGINE
from rankstep.engines.vllm.eras import outside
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
from rankstep.hazards import Era, Hazard
from rankstep.patching.fix import Assessment, Need
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.receipt import Lookup, Receipt, receipt_path
from rankstep.patching.settings import Mode, Settings
from rankstep.patching.shapes import Source, UnreadableSource


def examine(settings: Settings) -> Examination:
    trigger = find_trigger()
    plan = unless_unloaded(plan_for_install(settings), trigger)
    rehearsal = rehearse() if any(decision.apply for decision in plan) else Rehearsal()
    plan = [_beside_plugins(decision, rehearsal) for decision in plan]
    plugins = "; ".join(filter(None, (", ".join(rehearsal.names), rehearsal.overruling)))
    source = Source.installed("vllm")
    found = ENGINE.look_up_receipt(source) if source else Lookup(receipt_path())
    receipt, is_used = found.receipt, any(decision.by_receipt for decision in plan)
    vouched = None
    headers = {"vLLM plugins": plugins} if plugins else {}
    if receipt:
        vouched = {"path": str(found.path), "qualified": receipt.qualified, "used": is_used}
        headers["vLLM receipt"] = f"qualified here at {receipt.qualified} ({found.path})"
    return Examination(
        scope="MoE models with data parallelism",
        trigger=trigger,
        plan=plan,
        exposures=assess(plan),
        in_doubt=list(rehearsal.in_doubt),
        fields={"protocol": REVISION, "plugins": asdict(rehearsal), "receipt": vouched},
        headers=headers,
        warnings=[found.problem] if found.problem else [],
    )


def find_trigger() -> str | None:
    """What would load the overlay into a vLLM started by this Python."""
    if boot.is_installed():
        return HOOK
    plugins = importlib.metadata.entry_points(group=GENERAL).names
    return "vLLM plugin" if "rankstep" in plugins and is_allowed("rankstep") else None


def plan_for_install(settings: Settings) -> list[Decision]:
    source = Source.installed("vllm")
    if source is None:
        return []
    return make_plan(ENGINE.fixes, source, settings, ENGINE.look_up_receipt(source).receipt)


def assess(plan: list[Decision]) -> list[Exposure]:
    source = Source.installed("vllm")
    if source is None:
        return []
    is_used = any(decision.by_receipt for decision in plan)
    receipt = ENGINE.look_up_receipt(source).receipt if is_used else None
    return [assess_hazard(h, _find_absence(h, source, receipt), plan) for h in HAZARDS]


def _find_absence(hazard: Hazard, source: Source, receipt: Receipt | None) -> Assessment | None:
    """Why this install lacks the hazard. A run on it counts for more than a reading of it."""
    exposed = receipt.exposed.get(hazard.id) if receipt else None
    if exposed:
        return None
    finding = find_patch(hazard, source) or outside_installed(hazard.era, source)
    if receipt and exposed is False and not finding:
        return Assessment(Need.FIXED_UPSTREAM, f"stock passed {receipt.when}")
    return finding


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
        doubt = f"{rehearsal.in_doubt[name]}; `rankstep qualify --model NAME` tries what a job runs"
        return replace(decision, need=Need.UNKNOWN, apply=False, reason=doubt)
    return decision
