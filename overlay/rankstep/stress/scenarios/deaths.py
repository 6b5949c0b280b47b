"""A process is killed during a pause. The caller must get an error within 30 s."""

from __future__ import annotations

import asyncio
import functools
import os
import random
import signal

from rankstep.stress.gates import confirm_paused, stepping_alone
from rankstep.stress.group import Group, eventually
from rankstep.stress.scenarios.scenario import Scenario

KILLED_DURING_PAUSE = "killed-during-pause"
# With the silence that then counts as a hang, this makes 30 s.
_PATIENCE_SECONDS = 24


async def _kill(role: str, group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    [victim, *_] = group.pids(role, None if role == "coordinator" else rank)
    async with stepping_alone(group, rank) as alone:
        pause = asyncio.create_task(group.pause("keep", may_fail_with=""))
        if await confirm_paused(group, group.peers_of(rank)) and alone and not pause.done():
            group.reached(KILLED_DURING_PAUSE)
        os.kill(victim, signal.SIGKILL)
        # The coordinator stays held, so that the pause cannot end by itself.
        reader = group.llm.engine_core.resources.output_queue_task
        for _ in range(_PATIENCE_SECONDS if role != "coordinator" else 0):
            # Once the front end has stopped reading answers, patience cannot bring one.
            if await eventually(lambda: pause.done() or reader.done(), 1):
                break
            group.history.record("waiting")
        group.expect(not await pause, f"the pause succeeded although the {role} was dead")


def _scenario(name: str, role: str) -> Scenario:
    return Scenario(
        name=name,
        summary=f"the {role} is killed during a pause, which must then fail within 30 s",
        races=(KILLED_DURING_PAUSE,),
        default_cycles=1,
        cycle=functools.partial(_kill, role),
        kills_group=True,
    )


DEATHS = (
    _scenario("silent-death", "engine"),
    _scenario("worker-death", "worker"),
    _scenario("coordinator-death", "coordinator"),
)
