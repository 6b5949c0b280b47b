"""A weight update with no pause, while one rank is in a forward."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.vllm.gates import delivery, stepping_alone
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.scenarios.scenario import Scenario

RPC_MEETS_FORWARD = "rpc-meets-forward"


async def _cycle(group: Group, rng: random.Random) -> None:
    async with stepping_alone(group, rng.randrange(group.dp), max_tokens=64) as alone:
        update = asyncio.create_task(group.update())
        await delivery()
        if alone:
            group.reached(RPC_MEETS_FORWARD)
    while not update.done():
        seems_paused = await group.llm.is_paused() or await group.llm.is_sleeping()
        if hasattr(group.llm, "check_health_generate"):
            seems_paused |= await group.ask(0, "check_health_generate") == "sleeping"
            seems_paused |= not await group.ask(0, "is_inference_ready")
        group.expect(not seems_paused, "the group said it was paused, though nobody paused it")


UNPAUSED_RPC = Scenario(
    name="unpaused-rpc",
    summary="a cross-rank RPC reaches idle ranks while their peer is in a forward",
    races=(RPC_MEETS_FORWARD,),
    default_cycles=3,
    cycle=_cycle,
)
