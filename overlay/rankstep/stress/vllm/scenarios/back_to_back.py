"""A resume and a pause that reach a rank in one burst, while it holds a kept request."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.vllm.gates import Sightings, delivery, rank_busy
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.scenarios.pause_rpc import STRAY_START_SECONDS, pause_before_start
from rankstep.stress.vllm.scenarios.scenario import Scenario

RESUME_AND_PAUSE_AT_ONCE = "resume-and-pause-at-once"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    # A request sent during the pause would bring pause-rpc into it, so one is kept instead.
    await pause_before_start(group, rank, "keep", max_tokens=64)
    with Sightings(group) as seen:
        async with rank_busy(group, rank):
            calls = asyncio.gather(group.resume(), group.pause("keep"))
            await delivery()
            # Both have been sent, and the rank has not answered even the gate's own call.
            if group.unanswered_calls() >= 3 and group.open_requests and not seen.on(rank):
                group.reached(RESUME_AND_PAUSE_AT_ONCE)
        await calls
        await eventually(lambda: seen.on_peers_of(rank), STRAY_START_SECONDS)
    await group.update()
    await group.resume()


BACK_TO_BACK = Scenario(
    name="back-to-back",
    summary="resume and pause reach a busy rank together, then the weights are updated",
    races=(RESUME_AND_PAUSE_AT_ONCE,),
    default_cycles=3,
    cycle=_cycle,
    by_default=True,
)
