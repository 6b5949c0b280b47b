"""Two API servers' updates, which wait together for a rank that has been stopped."""

from __future__ import annotations

import asyncio
import random

from rankstep.stress.gates import delivery, process_held
from rankstep.stress.group import Group
from rankstep.stress.scenarios.scenario import Scenario

TWO_SERVERS_RPCS_AT_ONCE = "two-servers-rpcs-at-once"


async def _cycle(group: Group, rng: random.Random) -> None:
    api_servers = group.pids("API server")
    # Not rank 0, whose process holds the group's store.
    [engine] = group.pids("engine", rng.randrange(1, group.dp))
    await group.pause("keep")
    # If it finds both calls waiting, it reads its sockets in a fixed order: wrong for one of these.
    for order in (api_servers, api_servers[::-1]):
        updates = []
        async with process_held(group, "engine", engine):
            for other in order:
                # They share one port, so the one that is not stopped takes the call.
                async with process_held(group, "API server", other):
                    updates.append(asyncio.create_task(group.update()))
                    await delivery()
            if len(updates) == 2 and not any(update.done() for update in updates):
                group.reached(TWO_SERVERS_RPCS_AT_ONCE)
        await asyncio.gather(*updates)
    await group.resume()


RPC_ORDER = Scenario(
    name="rpc-order",
    summary="updates from two API servers reach the ranks in different orders",
    races=(TWO_SERVERS_RPCS_AT_ONCE,),
    default_cycles=4,
    cycle=_cycle,
    topologies=("api-servers",),
)
