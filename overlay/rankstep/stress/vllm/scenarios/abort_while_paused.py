"""A request that comes and goes during a pause, then one after the resume."""

from __future__ import annotations

import random

from rankstep.stress.vllm.gates import delivery, queued_while_paused
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.scenarios.scenario import Scenario

ABORTED_WHILE_PAUSED = "aborted-while-paused"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    await group.settle()
    await group.pause("keep")
    idle = await eventually(group.believed_idle)
    request = group.submit(rank)
    if await queued_while_paused(group, request, rank) and idle:
        group.reached(ABORTED_WHILE_PAUSED)
    # So that any wake-up is spent on the paused ranks.
    await delivery()
    await group.abort(request)
    await group.resume()
    group.submit(rank)
    await group.drain()


ABORT_WHILE_PAUSED = Scenario(
    name="abort-while-paused",
    summary="a request is sent and cancelled during a pause; the next one must be served",
    races=(ABORTED_WHILE_PAUSED,),
    default_cycles=3,
    cycle=_cycle,
    by_default=True,
)
