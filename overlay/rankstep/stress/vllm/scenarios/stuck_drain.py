"""A drain while the paused group holds a request back."""

from __future__ import annotations

import random

from rankstep.stress.vllm.gates import delivery, queued_while_paused
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.scenarios.scenario import Scenario

DRAIN_WITH_HELD_REQUEST = "drain-with-held-request"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    await group.settle()
    await group.pause("keep")
    idle = await eventually(group.believed_idle)
    if await queued_while_paused(group, group.submit(rank), rank) and idle:
        group.reached(DRAIN_WITH_HELD_REQUEST)
    await delivery()
    await group.wait_for_drain()
    await group.resume()


STUCK_DRAIN = Scenario(
    name="stuck-drain",
    summary="a request arrives during a pause; wait_for_requests_to_drain must still return",
    races=(DRAIN_WITH_HELD_REQUEST,),
    default_cycles=1,
    cycle=_cycle,
)
