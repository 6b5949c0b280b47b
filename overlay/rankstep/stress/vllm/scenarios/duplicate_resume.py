"""A resume for a group that is not paused, just as a request begins a wave."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.vllm.gates import delivery, stepping_alone
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.scenarios.scenario import Scenario

RESUME_BEFORE_START = "resume-before-start"


async def _cycle(group: Group, rng: random.Random) -> None:
    async with stepping_alone(group, rng.randrange(group.dp)) as alone:
        resume = asyncio.create_task(group.resume())
        await delivery()
        if alone:
            group.reached(RESUME_BEFORE_START)
    await resume


DUPLICATE_RESUME = Scenario(
    name="duplicate-resume",
    summary="a needless resume reaches idle ranks while their peer is in a forward",
    races=(RESUME_BEFORE_START,),
    default_cycles=3,
    cycle=_cycle,
    by_default=True,
)
