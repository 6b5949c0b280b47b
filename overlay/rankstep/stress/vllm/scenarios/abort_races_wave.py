"""A request and its abort that reach an idle rank in one burst."""

from __future__ import annotations

import random
from contextlib import AsyncExitStack

from rankstep.stress.vllm.gates import (
    Sightings,
    coordinator_held,
    delivery,
    rank_busy,
    rank_busy_later,
)
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.scenarios.scenario import Scenario

WHILE_BELIEVED_IDLE = "burst-while-believed-idle"
WHILE_BELIEVED_RUNNING = "burst-while-believed-running"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    await group.settle()
    await _send_and_abort(group, rank)
    await _update(group)
    async with AsyncExitStack() as gates:
        # A wave ends, and the front end does not hear of it.
        async with rank_busy_later(group, rank, 2):
            with Sightings(group) as seen:
                group.submit(rank)
                await eventually(lambda: len(seen.on(rank)) == 2 and not group.believed_idle())
            await gates.enter_async_context(coordinator_held(group))
        await group.drain()
        await group.silence()
        await _send_and_abort(group, rank)
    await _update(group)


async def _send_and_abort(group: Group, rank: int) -> None:
    race = WHILE_BELIEVED_IDLE if group.believed_idle() else WHILE_BELIEVED_RUNNING
    async with rank_busy(group, rank):
        request = group.submit(rank)
        if await eventually(lambda: group.was_sent(request)):
            group.reached(race)
        await group.abort(request)


async def _update(group: Group) -> None:
    """A peer that was woken in vain cannot pause."""
    await delivery()
    await group.pause("keep")
    await group.update()
    await group.resume()
    await group.settle()


ABORT_RACES_WAVE = Scenario(
    name="abort-races-wave",
    summary="a request and its abort reach an idle rank together; no peer may be left stepping",
    races=(WHILE_BELIEVED_IDLE, WHILE_BELIEVED_RUNNING),
    default_cycles=1,
    cycle=_cycle,
)
