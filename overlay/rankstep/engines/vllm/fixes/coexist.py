"""Decides which fixes can run beside the other projects that have patched vLLM.

Two pause protocols in one engine hang it, so one has to give way. That is rankstep's, unless the
other is known to be a cure for the same deadlocks and nothing else, or the user says so.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankstep.engines.vllm.ledger import LEDGER
from rankstep.patching.fix import Fix
from rankstep.patching.reading import definition_of
from rankstep.patching.rivals import Rival, find_rivals, package_of
from rankstep.patching.settings import Mode, read_words
from rankstep.patching.shapes import fingerprint_of

_WAVE_STATE = frozenset(
    {
        "current_wave=",
        "engines_running=",
        "ignore_start_dp_wave=",
        "pending_pause=",
        "step_counter=",
        "set_pause_state",
        "START_DP_WAVE",
    }
)
# The fingerprints of replacements that were read, and found to do nothing but cure a pause.
SUPERSEDED = {
    # prime-rl's four, from vLLM 0.17 to 0.20 (commit f18297fd7, src/prime_rl/inference/patches.py).
    "154a300a765e527b",
    "fc874f912d22d5f0",
    "11b1843a65e376f3",
    "9bf8a81935184c0b",
}


@dataclass(frozen=True)
class Outcome:
    """Which fixes and which rival patches give way."""

    # Why each fix that cannot run is left out.
    lost: dict[str, str]
    overruled: list[Rival]


def weigh_rivals(fixes: Iterable[Fix], live_class: type, *, may_overrule: bool = False) -> Outcome:
    """Changes nothing, so that `doctor` can ask too."""
    active = [fix for fix in fixes if LEDGER.is_active(fix.name)]
    found = {fix.name: find_rivals(_to_check(fix), live_class, _WAVE_STATE) for fix in active}
    rivals = list({(r.owner, r.method): r for each in found.values() for r in each}.values())
    # Half of our protocol, or half of theirs, would be worse than the whole of theirs.
    may_overrule = may_overrule and not LEDGER.gaps() and not any(map(_is_fixed, rivals))
    if may_overrule and all(map(_gives_way, rivals)):
        return Outcome({}, rivals)
    advice = "remove that patch"
    if may_overrule:
        packages = ",".join(sorted({name for rival in rivals for name in _packages_in(rival)}))
        advice += f", or set RANKSTEP_OVERRULE={packages} if all that it does is cure pauses"
    lost = {name: f"{each[0]}; {advice}" for name, each in found.items() if each}
    return Outcome(with_dependents(lost, active), [])


def with_dependents(lost: dict[str, str], fixes: list[Fix]) -> dict[str, str]:
    """A fix that needs a lost one is lost for the same reason."""
    reasons = LEDGER.gaps() | lost
    for _ in fixes:
        for fix in fixes:
            if causes := [reasons[name] for name in fix.needs if name in reasons]:
                reasons.setdefault(fix.name, causes[0])
    return {fix.name: reasons[fix.name] for fix in fixes if fix.name in reasons}


def describe_overruling(rivals: list[Rival]) -> str:
    packages = ", ".join(sorted({rival.package for rival in rivals}))
    methods = ", ".join(sorted({rival.method for rival in rivals}))
    return f"rankstep's fixes take the place of the patch by {packages} of {methods}"


def _to_check(fix: Fix) -> Fix:
    # One that needs no other only compares notes, which takes no more than that its wrappers run.
    trusting = LEDGER.mode is Mode.FORCE or not fix.needs
    return replace(fix, relies_on=()) if trusting else fix


def _is_fixed(rival: Rival) -> bool:
    """These run before the ranks have agreed, or have left nothing to go back to."""
    return rival.came_first or rival.method in ("__init__", "_initialize_kv_caches")


def _gives_way(rival: Rival) -> bool:
    if named := read_words("RANKSTEP_OVERRULE"):
        return _packages_in(rival) <= set(named)
    return all(map(_is_superseded, _their_layers(rival)))


def _packages_in(rival: Rival) -> set[str]:
    return {package_of(layer).lower() for layer in _their_layers(rival)}


def _their_layers(rival: Rival) -> list[object]:
    # Ray puts a tracing wrapper on every method of an actor.
    return [layer for layer in rival.layers if package_of(layer) != "ray"] or list(rival.layers)


def _is_superseded(layer: object) -> bool:
    node = definition_of(layer) if inspect.isfunction(layer) else None
    return node is not None and fingerprint_of(node) in SUPERSEDED
