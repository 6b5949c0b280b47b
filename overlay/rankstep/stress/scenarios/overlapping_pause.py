"""A second pause that one rank reads before the first one's vote, and its peers after."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.gates import Sightings, rank_busy, rank_busy_later
from rankstep.stress.group import Group
from rankstep.stress.scenarios.scenario import Scenario

SECOND_PAUSE_SPANS_VOTE = "second-pause-spans-vote"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    peers = group.peers_of(rank)
    steps = await _steps_to_vote(group)
    # Held one step short of the vote, the rank will read its messages once more. Its peers won't.
    gate = rank_busy_later(group, rank, steps - 1) if steps > 1 else rank_busy(group, rank)
    with Sightings(group) as seen:
        async with gate:
            first = asyncio.create_task(group.pause("keep"))
            while not first.done() and any(len(seen.on(peer)) < steps for peer in peers):
                await asyncio.sleep(0.002)
            second = asyncio.create_task(group.pause("keep"))
            if len(seen.on(rank)) == max(steps - 1, 0):
                group.reached(SECOND_PAUSE_SPANS_VOTE)
    await asyncio.gather(first, second)
    await group.update()
    await group.resume()


async def _steps_to_vote(group: Group) -> int:
    """The dummy batches that pausing an idle group takes: 0, 1 or 32, by release."""
    await group.pause("keep")
    await group.resume()
    with Sightings(group) as seen:
        await group.pause("keep")
        await group.resume()
        return len(seen.on(0))


OVERLAPPING_PAUSE = Scenario(
    name="overlapping-pause",
    summary="a second pause reaches one rank before the first one's vote, and its peers after",
    races=(SECOND_PAUSE_SPANS_VOTE,),
    default_cycles=3,
    cycle=_cycle,
)
