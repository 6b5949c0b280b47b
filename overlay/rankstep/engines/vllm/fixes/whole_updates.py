"""No request is served while vLLM's own weight update is under way, or after it has failed.

Symptom: tokens come from weights of which only some are new.
Cause: an update is several RPCs, and the loop steps between them, and after one that has raised.
This fix wraps nothing. It switches on turns/update.py.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import by_agreement
from rankstep.engines.vllm.fixes.hold import HOLD
from rankstep.engines.vllm.fixes.share_failures import SHARE_FAILURES
from rankstep.hazards import Era
from rankstep.patching.fix import Fix

WHOLE_UPDATES = by_agreement(
    Fix(
        name="whole-updates",
        summary="no forward runs on weights that are half updated",
        module=ENGINE_MODULE,
        wraps=(),
        relies_on=HOLD.relies_on,
        judge=needed_in(Era(), HOLD.relies_on),
        needs=(HOLD.name, SHARE_FAILURES.name),
    )
)
