"""A pause for a group that is paused already. The checker forbids any forward during it."""

from __future__ import annotations

import random

from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.scenarios.pause_rpc import pause_before_start
from rankstep.stress.vllm.scenarios.scenario import Scenario

PAUSE_WHILE_PAUSED = "pause-while-paused"


async def _cycle(group: Group, rng: random.Random) -> None:
    for second_mode in ("keep", "abort"):
        await pause_before_start(group, rng.randrange(group.dp), "keep")
        if await group.llm.is_paused():
            group.reached(PAUSE_WHILE_PAUSED)
        await group.pause(second_mode)
        await group.update()
        await group.resume()


FORWARD_WHILE_PAUSED = Scenario(
    name="forward-while-paused",
    summary="a paused group that holds a request is paused again; no forward may run",
    races=(PAUSE_WHILE_PAUSED,),
    default_cycles=2,
    cycle=_cycle,
    by_default=True,
)
