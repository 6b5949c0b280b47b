"""Which hazards this install has, and whether the overlay cures them. Imports no engine."""

from __future__ import annotations

import contextlib
import importlib.metadata
from dataclasses import dataclass
from enum import Enum

from rankstep import boot
from rankstep.fixes import FIXES, TRTLLM_FIXES
from rankstep.fixes.trtllm import contract
from rankstep.fixes.vllm.eras import outside
from rankstep.hazards import HAZARDS, Era, Hazard
from rankstep.patching.fix import Finding, Need
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.settings import Mode, Settings
from rankstep.patching.shapes import Source, UnreadableSource
from rankstep.their_plugins import GENERAL, is_allowed
from rankstep.tuner_hazards import TUNER_HAZARDS


class Status(str, Enum):
    CURED = "cured"
    # It cannot be cured, and the watchdog names it.
    REPORTED = "reported"
    EXPOSED = "exposed"
    FIXED_UPSTREAM = "fixed-upstream"
    PATCHED = "patched"
    NOT_APPLICABLE = "not-applicable"
    UNKNOWN = "unknown"


_WITHOUT_FIX = {
    Need.NEEDED: Status.EXPOSED,
    Need.UNSUPPORTED: Status.EXPOSED,
    Need.UNKNOWN: Status.UNKNOWN,
    Need.FIXED_UPSTREAM: Status.FIXED_UPSTREAM,
    Need.PATCHED: Status.PATCHED,
    Need.NOT_APPLICABLE: Status.NOT_APPLICABLE,
}


@dataclass(frozen=True)
class Package:
    version: str
    path: str


@dataclass(frozen=True)
class Exposure:
    hazard: Hazard
    status: Status
    reason: str


def find_package(name: str) -> Package | None:
    source = Source.installed(name)
    if source is None:
        return None
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        version = "(no version)"
    return Package(version, str(source.folder))


def find_trigger() -> str | None:
    """What would load the overlay into a vLLM started by this Python."""
    if boot.is_installed():
        return "start-up hook"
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
        _assess(hazard, _patched(hazard, source) or outside_installed(hazard.era, source), plan)
        for hazard in HAZARDS
    ]


def plan_for_tuner(source: Source | None, settings: Settings) -> list[Decision]:
    return make_plan(TRTLLM_FIXES, source, settings) if source else []


def assess_tuner(source: Source | None, plan: list[Decision]) -> list[Exposure]:
    if source is None:
        return []
    # An era means nothing in an autotuner that is not the known one.
    known = plan[0].need is Need.NEEDED
    return [
        _assess(
            hazard,
            (_patched(hazard, source) or contract.outside(hazard.era, source)) if known else None,
            plan,
        )
        for hazard in TUNER_HAZARDS
    ]


def stock_statuses() -> dict[str, Status]:
    return {e.hazard.id: e.status for e in assess(plan_for_install(Settings(Mode.OFF)))}


def outside_installed(era: Era, source: Source | None = None) -> Finding | None:
    # The plan's findings say so where the source cannot be read.
    with contextlib.suppress(UnreadableSource):
        if source := source or Source.installed("vllm"):
            return outside(era, source)
    return None


def _patched(hazard: Hazard, source: Source) -> Finding | None:
    names = [patch.name for patch in source.patches if hazard.id in patch.listed("Cures")]
    return Finding(Need.PATCHED, f"by the patch {names[0]}") if names else None


def _assess(hazard: Hazard, finding: Finding | None, plan: list[Decision]) -> Exposure:
    if finding:
        return Exposure(hazard, _WITHOUT_FIX[finding.need], finding.reason)
    decisions = [decision for decision in plan if decision.fix.name in hazard.fixes]
    if gaps := [decision for decision in decisions if decision.leaves_gap]:
        return Exposure(hazard, _WITHOUT_FIX[gaps[0].need], gaps[0].reason)
    if forced := [decision for decision in decisions if decision.need is Need.UNKNOWN]:
        return Exposure(hazard, Status.UNKNOWN, forced[0].reason)
    if applied := [decision.fix.name for decision in decisions if decision.apply]:
        status = Status.REPORTED if applied == ["watchdog"] else Status.CURED
        return Exposure(hazard, status, f"by {' and '.join(applied)}")
    return Exposure(hazard, _WITHOUT_FIX[decisions[0].need], decisions[0].reason)
