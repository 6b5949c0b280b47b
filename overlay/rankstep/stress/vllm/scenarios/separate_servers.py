"""Calls that reach only some of the servers, under external or hybrid load balancing."""

from __future__ import annotations

import asyncio
import random

from rankstep.hazards import Change, Era
from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import process_held
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.scenarios.scenario import Scenario

# Some of them are meant to hang a stock group.
_NEEDS = (Feature.SEPARATE_SERVERS, Feature.RESTARTS)
LONE_PAUSE = "lone-pause"
LONE_RESUME = "lone-resume"
STAGGERED_CALLS = "staggered-calls"


async def _retried_pause(group: Group, rng: random.Random) -> None:
    if await group.pause("keep"):
        group.reached(LONE_PAUSE)
    await group.pause("keep", server=rng.randrange(len(group.servers)))
    await group.update()
    await group.resume()


async def _one_by_one(group: Group, rng: random.Random) -> None:
    first = rng.randrange(len(group.servers))
    missing = [str(rank) for rank in range(group.dp) if rank not in group.servers[first].ranks]
    named = f"rank {', '.join(missing)} did not take up this call"
    group.reached(LONE_PAUSE)
    # Up to 0.20 this succeeds. Later it cannot, and the group must be left as it was.
    if not await group.pause("keep", server=first, may_fail_with=named):
        group.expect(not await group.servers[first].is_paused(), "a failed pause left it paused")
        group.submit(group.servers[first].ranks[0])
        await group.drain()
    await group.pause("keep")
    group.reached(LONE_RESUME)
    # vLLM's /resume passes the message on; the group must stay paused.
    if not await group.resume(server=first, may_fail_with=named):
        group.expect(await group.servers[first].is_paused(), "a failed resume left it unpaused")
    await group.resume()


async def _frozen_store(group: Group, _: random.Random) -> None:
    async with process_held(group, group.processes("engine", 0)[0]):
        group.reached(LONE_PAUSE)
        paused = await group.pause("keep", server=-1, may_fail_with="store has not answered")
    group.expect(not paused, "a pause succeeded although rank 0 was stopped")
    await group.pause("keep")
    await group.resume()


async def _independent_update(group: Group, rng: random.Random) -> None:
    version = next(group.versions)

    async def update_server(server: int, delays: list[float]) -> None:
        await asyncio.sleep(delays[0])
        await group.pause("keep", server=server)
        await asyncio.sleep(delays[1])
        await group.update(version, "load_version_alone", server=server)
        await group.resume(server=server)

    for rank in rng.sample(range(group.dp), rng.randrange(group.dp + 1)):
        group.submit(rank, max_tokens=rng.choice([8, 100]))
    delays = [[rng.choice([0, 0.02, 0.15]) for _ in range(2)] for _ in group.servers]
    if delays.count(delays[0]) < len(delays):
        group.reached(STAGGERED_CALLS)
    await asyncio.gather(*(update_server(*item) for item in enumerate(delays)))


RETRIED_PAUSE = Scenario(
    name="retried-pause",
    summary="all servers are paused, and then one of them again",
    races=(LONE_PAUSE,),
    default_cycles=3,
    cycle=_retried_pause,
    needs=_NEEDS,
)
ONE_BY_ONE = Scenario(
    name="one-by-one",
    summary="one server alone is paused, or resumed; it must succeed or name the missing ranks",
    races=(LONE_PAUSE, LONE_RESUME),
    default_cycles=1,
    cycle=_one_by_one,
    needs=_NEEDS,
)
FROZEN_STORE = Scenario(
    name="frozen-store",
    summary="rank 0 is stopped, and with it the store; another server's pause must fail in time",
    races=(LONE_PAUSE,),
    default_cycles=1,
    cycle=_frozen_store,
    needs=(*_NEEDS, Feature.GATES),
    era=Era(since=Change.PAUSE_BY_VOTE),
)
INDEPENDENT_UPDATE = Scenario(
    name="independent-update",
    summary="each server pauses, loads weights and resumes without waiting for the others",
    races=(STAGGERED_CALLS,),
    default_cycles=6,
    cycle=_independent_update,
    needs=(*_NEEDS, Feature.GATES),
    era=Era(since=Change.PAUSE_BY_VOTE),
)
