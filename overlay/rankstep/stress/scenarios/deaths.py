"""A process is killed during a pause. The caller must get an error within 30 s."""

from __future__ import annotations

import asyncio
import functools
import os
import random
import signal

from rankstep.stress.gates import delivery, new_latch
from rankstep.stress.group import Group, eventually
from rankstep.stress.scenarios.scenario import Scenario

KILLED_DURING_PAUSE = "killed-during-pause"
# With the silence that then counts as a hang, this makes 30 s.
_PATIENCE_SECONDS = 24


async def _kill(role: str, group: Group, rng: random.Random) -> None:
    rank = rng.randrange(group.dp)
    [victim, *_] = group.pids(role, None if role == "coordinator" else rank)
    await group.settle()
    # A rank that is kept busy does not read the pause, which so cannot end before the kill.
    latch = new_latch()
    busy = group.ask(rank, "collective_rpc", "hold_at_latch", None, (str(latch),))
    busy.add_done_callback(lambda call: call.cancelled() or call.exception())
    held = await eventually(latch.exists)
    pause = asyncio.create_task(group.pause("keep", may_fail_with=""))
    await delivery()
    if held and not pause.done():
        group.reached(KILLED_DURING_PAUSE)
    os.kill(victim, signal.SIGKILL)
    await delivery()
    latch.unlink(missing_ok=True)
    reader = group.llm.engine_core.resources.output_queue_task
    for _ in range(_PATIENCE_SECONDS):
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
