"""Every way to make a sleeping rank step. The worker fails if one does."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import confirm_paused, delivery, queued_while_paused, stepping_alone
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.scenarios.scenario import Scenario

RESUME_WHILE_ASLEEP = "resume-while-asleep"
SLEEP_BEFORE_START = "sleep-before-start"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    await group.settle()
    await group.sleep()
    if await queued_while_paused(group, group.submit(rank), rank):
        group.reached(RESUME_WHILE_ASLEEP)
    for call in (group.resume(), group.wake_up("weights"), group.pause("wait")):
        await call
        await delivery()
    await group.wake_up("kv_cache")
    await group.drain()

    async with stepping_alone(group, rank) as alone:
        sleep = asyncio.create_task(group.sleep("keep"))
        if await confirm_paused(group, group.peers_of(rank)) and alone:
            group.reached(SLEEP_BEFORE_START)
    await sleep
    await group.wake_up()


FORWARD_WHILE_ASLEEP = Scenario(
    name="forward-while-asleep",
    summary="a request, a resume, a partial wake-up, a pause and a late wave meet sleeping ranks",
    races=(RESUME_WHILE_ASLEEP, SLEEP_BEFORE_START),
    default_cycles=2,
    cycle=_cycle,
    needs=(Feature.GATES, Feature.FRONT_END, Feature.SLEEP),
)
