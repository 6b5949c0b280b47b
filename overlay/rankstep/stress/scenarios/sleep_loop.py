"""The loop of a trainer that shares its GPUs with vLLM. No request is sent while it sleeps."""

from __future__ import annotations

import random

from rankstep.stress.group import Group
from rankstep.stress.scenarios.pause_rpc import pause_before_start
from rankstep.stress.scenarios.scenario import Scenario

SLEEP_AFTER_PAUSE = "sleep-after-pause"


async def _cycle(group: Group, rng: random.Random) -> None:
    if await pause_before_start(group, rng.randrange(group.dp), rng.choice(["abort", "keep"])):
        group.reached(SLEEP_AFTER_PAUSE)
    await group.wait_for_drain()
    await group.sleep()
    await group.wake_up("weights")
    await group.update()
    await group.wake_up("kv_cache")
    await group.resume()
    group.submit(rng.randrange(group.dp))


SLEEP_LOOP = Scenario(
    name="sleep-loop",
    summary="pause, drain, sleep, wake the weights, update, wake the KV cache, resume",
    races=(SLEEP_AFTER_PAUSE,),
    default_cycles=3,
    cycle=_cycle,
    companion_of="forward-while-paused",
)
