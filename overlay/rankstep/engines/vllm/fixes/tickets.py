"""A front end that calls every rank puts a ticket on each control call.

Symptom: two API servers' RPCs hang, or leave the ranks with different weights.
Cause: each rank runs calls in the order of their arrival. A ticket lets the ranks tell that they
hold the same call, and agree which goes first.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import CLIENT, CLIENT_MODULE, needed_in
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL, after_roll_call, roll_of
from rankstep.engines.vllm.fixes.scope import UNTESTED_METHODS
from rankstep.engines.vllm.fixes.take_turns import TAKE_TURNS
from rankstep.engines.vllm.fixes.turns.messages import with_ticket
from rankstep.engines.vllm.upstream import CoreClient
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import ALL, Count, Order, Presence

_RELIED_ON = (
    Order(
        f"{CLIENT}:DPLBAsyncMPClient.call_utility_async",
        "a call goes to every engine under the name that it was given",
        "method core_engines _call_utility_async() gather()",
        ALL,
    ),
    Count(
        f"{CLIENT}:DPLBAsyncMPClient",
        "no other code calls an engine",
        "_call_utility_async()",
        but_for=UNTESTED_METHODS,
    ),
    Presence(
        f"{CLIENT}:DPLBAsyncMPClient",
        "the control calls have these names",
        "collective_rpc pause_scheduler pause_generation resume_scheduler sleep wake_up",
    ),
)


def _add_ticket(call_every_engine: Method) -> Method:
    async def wrapper(self: CoreClient, method: str, *args: object) -> object:
        if roll := roll_of(self):
            await roll.finished()
            ranks = self.vllm_config.parallel_config.data_parallel_size
            if TICKETS.name in roll.in_force and len(self.core_engines) == ranks:
                method = with_ticket(method, self.client_index)
        return await call_every_engine(self, method, *args)

    return wrapper


TICKETS = after_roll_call(
    Fix(
        name="tickets",
        summary="all ranks run the front ends' control calls in one order",
        module=CLIENT_MODULE,
        wraps=(
            Wrap("DPLBAsyncMPClient", "call_utility_async", _add_ticket),
            Wrap("DPLBAsyncMPClient", "call_utility_all_async", _add_ticket, optional=True),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(ROLL_CALL.name, TAKE_TURNS.name),
    )
)
