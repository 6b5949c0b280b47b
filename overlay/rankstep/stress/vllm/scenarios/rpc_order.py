"""Two API servers' updates, which wait together for a rank that has been stopped."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import Sightings, delivery, process_held
from rankstep.stress.vllm.group import Group, Process, eventually
from rankstep.stress.vllm.scenarios.scenario import Scenario

TWO_SERVERS_RPCS_AT_ONCE = "two-servers-rpcs-at-once"
# More than a socket holds, so a stopped server keeps the end of the call from a stopped rank.
_BALLAST = 600_000
_START_SECONDS = 120
_LATE_RANK_SECONDS = 0.5


async def _answers_alone(group: Group, other: Process) -> None:
    """The port answers as soon as one server is up, and the other may still be starting."""
    async with process_held(group, other):
        asking = asyncio.create_task(group.servers[0].is_paused())
        for _ in range(_START_SECONDS):
            if await eventually(asking.done, 1):
                break
            group.history.record("waiting")
        await asking


async def _cycle(group: Group, rng: random.Random) -> None:
    # They share one port, so the one that is not stopped takes a call.
    first, second = rng.sample(group.processes("API server"), 2)
    # Not rank 0, whose process holds the group's store.
    late = rng.randrange(1, group.dp)
    [engine] = group.processes("engine", late)
    for other in (first, second):
        await _answers_alone(group, other)
    await group.pause("keep")
    with Sightings(group) as seen:
        async with process_held(group, engine) as release_engine:
            async with process_held(group, second):
                updates = [asyncio.create_task(group.update(ballast=_BALLAST))]
                has_left = await eventually(lambda: "update" in seen.on(0))
            async with process_held(group, first):
                updates.append(asyncio.create_task(group.update()))
                await delivery()
                if has_left and not any(update.done() for update in updates):
                    group.reached(TWO_SERVERS_RPCS_AT_ONCE)
                release_engine()
                # On stock it takes up the second update. With the overlay it waits for the first.
                await eventually(lambda: "update" in seen.on(late), _LATE_RANK_SECONDS)
    await asyncio.gather(*updates)
    await group.resume()


RPC_ORDER = Scenario(
    name="rpc-order",
    summary="updates from two API servers reach the ranks in different orders",
    races=(TWO_SERVERS_RPCS_AT_ONCE,),
    default_cycles=4,
    cycle=_cycle,
    needs=(Feature.GATES, Feature.TWO_API_SERVERS),
)
