"""No request is served while vLLM's own weight update is under way, or after it has failed.

Symptom: tokens come from weights of which only some are new.
Cause: an update is several RPCs, and the loop steps between them, and after one that has raised.
turns/update.py knows when that is, and the sequencer then keeps the loop from stepping.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import by_agreement
from rankstep.engines.vllm.fixes.hold import HOLD
from rankstep.engines.vllm.fixes.share_failures import SHARE_FAILURES
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap


def _unless_barred(execute_dummy_batch: Method) -> Method:
    """A pause steps on to its vote. No rank has real work then, so all skip the forward."""

    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> object:
        sequencer = state_of(self).sequencer
        is_barred = sequencer is not None and sequencer.bars_forwards
        return None if is_barred else execute_dummy_batch(self, *args, **kwargs)

    return wrapper


WHOLE_UPDATES = by_agreement(
    Fix(
        name="whole-updates",
        summary="no forward runs on weights that are half updated",
        module=ENGINE_MODULE,
        wraps=(Wrap("DPEngineCoreProc", "execute_dummy_batch", _unless_barred),),
        relies_on=HOLD.relies_on,
        judge=needed_in(Era(), HOLD.relies_on),
        needs=(HOLD.name, SHARE_FAILURES.name),
        skipped_with_needs=True,
    )
)
