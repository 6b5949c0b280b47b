"""Decides which fixes to apply. The overlay and `doctor` share this, so they cannot disagree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rankstep.patching.fix import Assessment, Fix, Need
from rankstep.patching.settings import Mode, Settings
from rankstep.patching.shapes import Source, UnreadableSource


@dataclass(frozen=True)
class Decision:
    """Whether to apply one fix, and why."""

    fix: Fix
    need: Need
    apply: bool
    reason: str

    @property
    def leaves_gap(self) -> bool:
        harmless = (Need.FIXED_UPSTREAM, Need.PATCHED, Need.NOT_APPLICABLE, Need.NOT_ENABLED)
        return not self.apply and self.need not in harmless


def make_plan(fixes: Sequence[Fix], source: Source, settings: Settings) -> list[Decision]:
    plan: dict[str, Decision] = {}
    replaced = {name: p.name for p in source.patches for name in p.listed("Replaces-Fixes")}
    for fix in fixes:
        finding = Assessment(Need.PATCHED, f"by the patch {replaced.get(fix.name)}")
        decision = _decide(fix, finding if fix.name in replaced else _judge(fix, source), settings)
        if decision.apply and (lost := [plan[n] for n in fix.needs if plan[n].leaves_gap]):
            decision = Decision(fix, lost[0].need, False, lost[0].reason)
        plan[fix.name] = decision
    return list(plan.values())


def _judge(fix: Fix, source: Source) -> Assessment:
    try:
        return fix.judge(source)
    except UnreadableSource as error:
        return Assessment(Need.UNKNOWN, f"unknown code: {error}")


def _decide(fix: Fix, finding: Assessment, settings: Settings) -> Decision:
    need, reason = finding.need, finding.reason
    if fix.opt_in and fix.switch not in settings.enable:
        return Decision(fix, Need.NOT_ENABLED, False, f"opt-in: RANKSTEP_ENABLE={fix.switch}")
    forced = need is Need.UNKNOWN and settings.mode is Mode.FORCE
    if need is Need.UNKNOWN and not forced:
        return Decision(fix, need, False, f"{reason}; RANKSTEP=force would patch it anyway")
    if need is not Need.NEEDED and not forced:
        return Decision(fix, need, False, reason)
    if not settings.mode.applies_fixes:
        return Decision(fix, need, False, f"RANKSTEP={settings.mode.value}")
    if fix.name in settings.skip:
        return Decision(fix, need, False, "RANKSTEP_SKIP")
    return Decision(fix, need, True, f"forced onto {reason}" if forced else reason)
