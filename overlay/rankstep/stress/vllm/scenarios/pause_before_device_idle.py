"""An update right after a pause, on a device that lags behind its host."""

from __future__ import annotations

import random

from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import Sightings
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.scenarios.scenario import Scenario

FORWARDS_QUEUED = "forwards-queued-on-device"


async def _cycle(group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    await group.pause("keep")
    await group.rpc("set_device_lag", "0.015")
    await group.resume()
    with Sightings(group) as seen:
        group.submit(rank, max_tokens=1)
        await group.drain()
        await group.pause("keep")
        if "queued dummy" in seen.on(rank):
            group.reached(FORWARDS_QUEUED)
    await group.update()
    await group.rpc("set_device_lag", "0")
    await group.resume()


PAUSE_BEFORE_DEVICE_IDLE = Scenario(
    name="pause-before-device-idle",
    summary="the last dummy batches are still on the device when the host has paused",
    races=(FORWARDS_QUEUED,),
    default_cycles=2,
    cycle=_cycle,
    needs=(Feature.LIGHT_WORKER, Feature.FRONT_END),
)
