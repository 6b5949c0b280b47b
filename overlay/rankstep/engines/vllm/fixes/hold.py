"""All ranks run a ticketed call between the same two forwards.

Symptom: a `collective_rpc` that spans ranks hangs when requests are running.
Cause: ranks read it at different steps, so one enters the RPC and another the next forward.
The scheduler is never stopped: the ranks do real work up to the step that they agree on. This fix
wraps nothing. It switches on that part of turns/agenda.py.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import by_agreement
from rankstep.engines.vllm.fixes.loop import LOOP
from rankstep.hazards import Era
from rankstep.patching.fix import Fix

HOLD = by_agreement(
    Fix(
        name="hold",
        summary="all ranks run an RPC between the same two forwards",
        module=ENGINE_MODULE,
        wraps=(),
        relies_on=LOOP,
        judge=needed_in(Era(), LOOP),
        needs=("take-turns", "tickets"),
    )
)
