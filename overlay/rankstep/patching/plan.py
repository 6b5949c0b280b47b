"""Decides which fixes to apply. The overlay and `doctor` share this, so they cannot disagree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankstep.patching.fix import Assessment, Fix, Need
from rankstep.patching.receipt import Receipt
from rankstep.patching.settings import Mode, Settings
from rankstep.patching.shapes import Source, UnreadableSource

_FORCE = "RANKSTEP=force would patch it anyway"


@dataclass(frozen=True)
class Decision:
    """Whether to apply one fix, and why."""

    fix: Fix
    need: Need
    apply: bool
    reason: str
    # Whether only a receipt says so.
    by_receipt: bool = False

    @property
    def leaves_gap(self) -> bool:
        harmless = (Need.FIXED_UPSTREAM, Need.PATCHED, Need.NOT_APPLICABLE, Need.NOT_ENABLED)
        return not self.apply and self.need not in harmless


def make_plan(
    fixes: Sequence[Fix], source: Source, settings: Settings, receipt: Receipt | None = None
) -> list[Decision]:
    plan: dict[str, Decision] = {}
    replaced = {name: p.name for p in source.patches for name in p.listed("Replaces-Fixes")}
    for fix in fixes:
        finding = Assessment(Need.PATCHED, f"by the patch {replaced.get(fix.name)}")
        finding = finding if fix.name in replaced else _judge(fix, source)
        vouched = _vouch(fix, finding, receipt) if receipt else None
        decision = replace(_decide(fix, vouched or finding, settings), by_receipt=bool(vouched))
        if decision.apply and (lost := [plan[n] for n in fix.needs if plan[n].leaves_gap]):
            decision = Decision(fix, lost[0].need, False, lost[0].reason)
        plan[fix.name] = decision
    return list(plan.values())


def _judge(fix: Fix, source: Source) -> Assessment:
    try:
        return fix.judge(source)
    except UnreadableSource as error:
        return Assessment(Need.UNKNOWN, f"unknown code: {error}")


def _vouch(fix: Fix, finding: Assessment, receipt: Receipt) -> Assessment | None:
    """What a run on this install has shown, where the code does not say so."""
    needed = receipt.needed.get(fix.name)
    if needed and finding.need is not Need.NEEDED:
        return Assessment(Need.NEEDED, f"qualified {receipt.when}")
    if needed is False and finding.need is Need.UNKNOWN:
        return Assessment(Need.FIXED_UPSTREAM, f"stock passed {receipt.when}")
    return None


def _decide(fix: Fix, finding: Assessment, settings: Settings) -> Decision:
    need, reason = finding.need, finding.reason
    if fix.opt_in and fix.switch not in settings.enable:
        return Decision(fix, Need.NOT_ENABLED, False, f"opt-in: RANKSTEP_ENABLE={fix.switch}")
    forced = need is Need.UNKNOWN and settings.mode is Mode.FORCE
    if need is Need.UNKNOWN and (advice := finding.advice or (not forced and _FORCE)):
        reason += f"; {advice}"
    if need is not Need.NEEDED and not forced:
        return Decision(fix, need, False, reason)
    if not settings.mode.applies_fixes:
        return Decision(fix, need, False, f"RANKSTEP={settings.mode.value}")
    if fix.name in settings.skip:
        return Decision(fix, need, False, "RANKSTEP_SKIP")
    return Decision(fix, need, True, f"forced onto {reason}" if forced else reason)
