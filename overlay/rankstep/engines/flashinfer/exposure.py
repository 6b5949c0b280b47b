"""Which hazards the installed FlashInfer has, and whether the overlay cures them."""

from __future__ import annotations

from rankstep import boot
from rankstep.engines.flashinfer import contract
from rankstep.engines.flashinfer.fixes import FIXES
from rankstep.engines.flashinfer.hazards import HAZARDS
from rankstep.exposure import HOOK, Examination, assess_hazard, unless_unloaded
from rankstep.patching.fix import Need
from rankstep.patching.plan import make_plan
from rankstep.patching.settings import Settings
from rankstep.patching.shapes import Source

_SCOPE = "ranks that tune as a group"
_CAVEAT = "The FlashInfer fix has run on the real package, but on CPUs and without its kernels."


def examine(settings: Settings) -> Examination:
    source, trigger = Source.installed("flashinfer"), HOOK if boot.is_installed() else None
    if source is None:
        return Examination(_SCOPE, trigger, [], [])
    plan = unless_unloaded(make_plan(FIXES, source, settings), trigger)
    # An era means nothing in an autotuner that is not the known one.
    is_known = plan[0].need is Need.NEEDED
    exposures = [
        assess_hazard(hazard, contract.outside(hazard.era, source) if is_known else None, plan)
        for hazard in HAZARDS
    ]
    return Examination(_SCOPE, trigger, plan, exposures, caveat=_CAVEAT * is_known)
