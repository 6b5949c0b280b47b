"""A START_DP_WAVE that arrives after the pause, in both of the orders that bring one about."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.vllm.gates import (
    Sightings,
    confirm_paused,
    coordinator_held,
    queued_while_paused,
    rank_busy,
    stepping_alone,
)
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.scenarios.scenario import Scenario

REQUEST_WHILE_PAUSED = "request-while-paused"
PAUSE_BEFORE_START = "pause-before-start"
# A START crosses the coordinator in about a millisecond. A sound fix sends none to wait for.
STRAY_START_SECONDS = 0.5


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    await _update_after_request_while_paused(group, rank)
    await group.resume()
    if await pause_before_start(group, rank, rng.choice(["abort", "wait", "keep"])):
        group.reached(PAUSE_BEFORE_START)
    await group.update()
    await group.resume()


async def _update_after_request_while_paused(group: Group, rank: int) -> None:
    """Any wake-up reaches the peers before the update does, and `rank` together with it."""
    await group.settle()
    await group.pause("keep")
    idle = await eventually(group.believed_idle)
    async with coordinator_held(group) as release_coordinator:
        queued = await queued_while_paused(group, group.submit(rank), rank)
        with Sightings(group) as seen:
            async with rank_busy(group, rank):
                release_coordinator()
                await eventually(lambda: seen.on_peers_of(rank), STRAY_START_SECONDS)
                update = asyncio.create_task(group.update())
            await eventually(lambda: seen.on(rank))
            if idle and queued and seen.on(rank)[:1] == ["update"]:
                group.reached(REQUEST_WHILE_PAUSED)
    await update


async def pause_before_start(
    group: Group, rank: int, mode: str, *, max_tokens: int = 8, clear_cache: bool = False
) -> bool:
    """Pause while `rank` is in a request's first forward and its peers have not been woken.

    Returns whether that order came about.
    """
    async with stepping_alone(group, rank, max_tokens) as alone:
        pause = asyncio.create_task(group.pause(mode, clear_cache=clear_cache))
        peers_paused = await confirm_paused(group, group.peers_of(rank))
    await pause
    return alone and peers_paused


PAUSE_RPC = Scenario(
    name="pause-rpc",
    summary="a request meets a pause, the wake-up comes late, then the weights are updated",
    races=(REQUEST_WHILE_PAUSED, PAUSE_BEFORE_START),
    default_cycles=3,
    cycle=_cycle,
    by_default=True,
)
