"""An RPC to a running group stops the group, runs, and lets it go on.

Symptom: a `collective_rpc` that spans ranks hangs when requests are running.
Cause: ranks read it at different steps, so one enters the RPC and another the next forward.
No vote is needed to stop: a rank that announces a wave stays in it until its end, so when every
rank has been outside a wave once, no wave is left.
Still needed on vLLM 0.35.
"""

from __future__ import annotations

from rankstep.fixes.vllm.agree import by_agreement
from rankstep.fixes.vllm.announce import announce_if_due
from rankstep.fixes.vllm.device_idle import wait_for_device
from rankstep.fixes.vllm.eras import ENGINE_MODULE, needed_in
from rankstep.fixes.vllm.turns.calls import Call
from rankstep.fixes.vllm.turns.rank import Rank, Waiting
from rankstep.hazards import Era
from rankstep.patching.fix import Fix

_RELIED_ON = ("v1/core/sched/scheduler.py:Scheduler.set_pause_state",)


def run_held(rank: Rank, call: Call) -> Waiting[None]:
    scheduler = rank.engine.scheduler
    before = scheduler.pause_state
    rank.held = before.name == "UNPAUSED"
    scheduler.set_pause_state(type(before).PAUSED_ALL)
    try:
        yield from rank.wave_over()
        yield from rank.meet_again(call, "stopped")
        wait_for_device(rank.engine)
        rank.run(call)
        # Or a quick rank would wait in a forward, where a GPU's collectives time out.
        yield from rank.meet_again(call, "done")
    finally:
        rank.held = False
        scheduler.set_pause_state(before)
        announce_if_due(rank.engine)


HOLD = by_agreement(
    Fix(
        name="hold",
        summary="the group stands still for an RPC that comes without a pause",
        module=ENGINE_MODULE,
        wraps=(),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=("take-turns", "tickets"),
    )
)
