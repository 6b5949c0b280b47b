"""Seeded control calls that overlap, are cancelled, and meet requests and busy ranks."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable, Coroutine
from typing import Any

from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import process_held
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.plan import Step, draw_plan, parse_plan, write_plan
from rankstep.stress.vllm.scenarios.scenario import Cycle, Scenario

CALLS_OVERLAP = "calls-overlap"
_STALL_SECONDS = 0.03
MakeCall = Callable[[Group, Step], Coroutine[Any, Any, Any]]


async def _perform(group: Group, plan: list[Step]) -> None:
    await start_all(group, plan, make_call)
    await group.wake_up()
    await group.resume()
    await group.drain()


async def start_all(group: Group, plan: list[Step], make_call: MakeCall) -> None:
    """Returns when all of the plan's calls have."""
    group.history.record("plan", steps=write_plan(plan))
    calls: list[asyncio.Task[Any]] = []
    stalls: list[asyncio.Task[None]] = []
    for step in plan:
        if step.verb == "wait":
            await asyncio.sleep(int(step.argument) / 1000)
        elif step.verb == "join":
            await asyncio.gather(*calls, return_exceptions=True)
        elif step.verb == "cancel":
            for call in calls[-1:]:
                call.cancel()
        elif step.verb == "request":
            group.submit(int(step.argument) % group.dp, max_tokens=12 * len(calls) % 50 + 1)
        elif step.verb == "stall":
            await asyncio.gather(*stalls)
            stalls = [asyncio.create_task(_stall(group, step.argument))]
        else:
            if any(not call.done() for call in calls):
                group.reached(CALLS_OVERLAP)
            calls.append(asyncio.create_task(make_call(group, step)))
        await asyncio.sleep(0)
    await asyncio.gather(*calls, *stalls, return_exceptions=True)
    if not group.llm:
        # A call whose connection was dropped may still be on its way through the API server.
        await asyncio.sleep(0.1)


def make_call(group: Group, step: Step, **how: Any) -> Coroutine[Any, Any, Any]:
    mode, _, clear = step.argument.partition("+")
    match step.verb:
        case "pause":
            return group.pause(mode, clear_cache=bool(clear), **how)
        case "sleep":
            return group.sleep(mode, **how)
        case "wake":
            return group.wake_up(None if mode == "all" else mode, **how)
        case "resume":
            return group.resume(**{"may_fail_with": "still in flight"} | how)
        case "update":
            return group.update(**how)
        case "abort":
            return group.abort(next(reversed(group.open_requests), "none"))
    # Two API servers may see different moments of the same call, as on stock.
    allowed = {"may_fail_with": "different"} if group.layout.topology == "api-servers" else {}
    return group.call("is_paused", lambda server: server.is_paused(), **allowed | how)


async def _stall(group: Group, whom: str) -> None:
    role, rank = (
        ("coordinator", None) if whom == "coordinator" else ("engine", int(whom) % group.dp)
    )
    async with process_held(group, group.processes(role, rank)[0]):
        await asyncio.sleep(_STALL_SECONDS)


async def _cycle(group: Group, rng: random.Random) -> None:
    await _perform(group, draw_plan(rng, group.dp))


def _replay(steps: str) -> Cycle:
    async def cycle(group: Group, _: random.Random) -> None:
        # The given steps may hold no overlap, and are the race themselves.
        group.reached(CALLS_OVERLAP)
        await _perform(group, parse_plan(steps))

    return cycle


EXPLORE = Scenario(
    name="explore",
    summary="seeded control calls that overlap and are cancelled; a failure is shrunk",
    races=(CALLS_OVERLAP,),
    default_cycles=20,
    cycle=_cycle,
    needs=(Feature.GATES, Feature.SLEEP, Feature.ONE_SERVER, Feature.RESTARTS),
    replay=_replay,
)
