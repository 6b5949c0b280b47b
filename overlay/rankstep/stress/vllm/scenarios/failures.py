"""One thing fails. Every call and request must then end, with an error that says who and why."""

from __future__ import annotations

import asyncio
import random
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from rankstep.hazards import Change, Era
from rankstep.patching.settings import read_record_folder
from rankstep.stress.processes import has_waiter
from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import Sightings, delivery
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.layout import INJECTED, STALL_SECONDS
from rankstep.stress.vllm.scenarios.diagnosed import record_folder
from rankstep.stress.vllm.scenarios.scenario import Cycle, Scenario, scenario

FAULT = "fault"
_KILLED_DURING_PAUSE = "killed-during-pause"
ANY_ERROR: dict[str, Any] = {"may_fail_with": ""}
_NEEDS = (Feature.GATES, Feature.FRONT_END, Feature.RESTARTS)
_LIGHT = (Feature.LIGHT_WORKER, Feature.FRONT_END)
_HEADLESS = (Feature.GATES, Feature.HEADLESS_NODE, Feature.RESTARTS)
# After a kill. With the silence that then counts as a hang, this makes 30 s.
_PATIENCE_SECONDS = 24
_T = TypeVar("_T")


def failure(name: str, race: str = FAULT, **settings: Any) -> Callable[[Cycle], Scenario]:
    """Like `scenario`, for one that leaves the group dead unless it says otherwise."""
    settings = {"needs": _NEEDS, "kills_group": True, **settings}
    return scenario(name, race, **settings)


async def soon(group: Group, awaitable: Awaitable[_T]) -> _T:
    return await group.in_time(awaitable, group.failure_seconds)


async def load_all_ranks(group: Group) -> None:
    requests = [group.submit(rank, max_tokens=1500) for rank in range(group.dp)]
    if group.llm:
        await eventually(lambda: all(map(group.begun, requests)))
    else:
        await delivery()


def expect_errors(group: Group, *words: str) -> None:
    """Of the calls and requests that have failed since the last such check."""
    group.expect(group.errors, f"nothing has failed, with {words} or otherwise")
    # The patches only end the wait.
    for error in group.errors if group.cures("failed-update") else ():
        group.expect(all(word in error for word in words), f"an error lacks {words}: {error}")
    group.errors.clear()


async def _trouble_is_recorded() -> None:
    folder = record_folder()
    while not folder.diagnose().hang:
        await asyncio.sleep(0.2)


async def expect_health(
    group: Group, wanted: bool, of_servers: Callable[[list[bool]], bool] = all
) -> None:
    # It is what makes `probe` fail. Without it the silence counts as a hang.
    if not wanted and read_record_folder() and group.cures("failed-update"):
        await _trouble_is_recorded()
    for _ in range(30):
        if of_servers([await server.is_healthy() == wanted for server in group.servers]):
            return
        await asyncio.sleep(0.1)
    can = "can" if wanted else "cannot"
    group.expect(False, f"/health does not say that the group {can} serve")


def draw_victim(group: Group, rng: random.Random) -> tuple[str, str]:
    """A worker's number across all ranks, and what an error must call it."""
    if group.dp == 1:
        return "1", "worker 1"
    victim = rng.randrange(group.dp * group.layout.workers)
    return str(victim), f"rank {victim // group.layout.workers}"


@failure("failed-update", least_tp_alone=2)
async def _failed_paused_update(group: Group, rng: random.Random) -> None:
    """A paused update raises on one rank; later calls and requests must fail with that error."""
    await _fail_update(group, rng, paused=True)


@failure("failed-update-unpaused", least_tp_alone=2)
async def _failed_unpaused_update(group: Group, rng: random.Random) -> None:
    """The same, with no pause."""
    await _fail_update(group, rng, paused=False)


async def _fail_update(group: Group, rng: random.Random, *, paused: bool) -> None:
    victim, name = draw_victim(group, rng)
    await load_all_ranks(group)
    if paused:
        await group.pause("keep")
    await group.rpc("fault_in_call", "raise", victim, "load_version")
    group.reached(FAULT)
    await soon(group, group.update(**ANY_ERROR))
    # A retry must not pair with the collective that the other ranks are still in.
    await soon(group, asyncio.gather(group.resume(**ANY_ERROR), group.update(**ANY_ERROR)))
    await soon(group, group.drain())
    await expect_health(group, False)
    expect_errors(group, name, INJECTED)


# Over HTTP, a launched server's errors are not kept, since they may quote a prompt.
@failure(
    "failed-update-servers",
    needs=(Feature.TOKEN_REFERENCE, Feature.SEPARATE_SERVERS, Feature.RESTARTS),
)
async def _failed_update_of_one_server(group: Group, _: random.Random) -> None:
    """The same, where each rank has its own server."""
    await group.pause("keep")
    await group.rpc("fault_in_call", "raise", "0", "load_version")
    group.reached(FAULT)
    servers, version = range(len(group.servers)), next(group.versions)
    await soon(
        group, asyncio.gather(*(group.update(version, server=s, **ANY_ERROR) for s in servers))
    )
    await expect_health(group, False)
    group.errors.clear()
    await soon(group, asyncio.gather(*(group.resume(server=s, **ANY_ERROR) for s in servers)))
    expect_errors(group, "rank 0", INJECTED)


@failure("lost-step-error", least_tp=2, least_tp_alone=2)
async def _lost_step_error(group: Group, rng: random.Random) -> None:
    """A worker that does not reply raises in a step; the requests must fail with its error."""
    rank, tp = rng.randrange(group.dp), group.layout.tp
    await group.settle()
    await group.rpc(
        "fault_in_call", "raise", str(rank * group.layout.workers + tp - 1), "execute_model"
    )
    group.reached(FAULT)
    for each in range(group.dp):
        group.submit(each, max_tokens=100)
    await soon(group, group.drain())
    await soon(group, group.pause("keep", **ANY_ERROR))
    await expect_health(group, False)
    of_rank = f" of rank {rank}" if group.dp > 1 else ""
    expect_errors(group, f"worker {tp - 1}{of_rank}", INJECTED)


@failure("orphaned-node", needs=_HEADLESS)
async def _orphaned_node(group: Group, _: random.Random) -> None:
    """The head node is killed while the group is idle; the headless node must end."""
    await group.settle()
    left = group.node_of(group.dp - 1)
    for process in group.node_of(0):
        group.signal(process, signal.SIGKILL)
    group.reached(FAULT)

    async def node_has_ended() -> None:
        while any(map(group.is_running, left)):
            await asyncio.sleep(0.1)

    await soon(group, node_has_ended())


@failure("forward-during-update", least_tp_alone=1, kills_group=False)
async def _forward_during_update(group: Group, _: random.Random) -> None:
    """An update of several calls meets a running group; no forward may run within it."""
    await load_all_ranks(group)
    group.reached(FAULT)
    if hasattr(group.llm, "start_weight_update"):
        await group.rpc("start_weight_update")
        with Sightings(group) as seen:
            request = group.open_requests[group.submit(0)]
            await delivery()
            await group.update(method="load_version_alone")
            await delivery()
            forwards = [p for rank in range(group.dp) for p in seen.on(rank) if p != "update"]
        group.expect(not forwards, f"{len(forwards)} forwards ran within the update")
        await group.rpc("finish_weight_update")
        await request
    await group.pause("abort")
    await group.resume()


@failure("update-during-shutdown", era=Era(since=Change.SHUTDOWN_DRAINS))
async def _update_during_shutdown(group: Group, rng: random.Random) -> None:
    """SIGTERM has reached only one rank; all ranks must take each update, or none."""
    await load_all_ranks(group)
    group.signal(group.processes("engine", rng.randrange(group.dp))[0], signal.SIGTERM)
    await delivery()
    with Sightings(group) as seen:
        for _ in range(12):
            await group.update(method="load_version_alone", may_fail_with="shutting down")
        await delivery()
        taken = [seen.on(rank).count("update") for rank in range(group.dp)]
    if group.errors:
        group.reached(FAULT)
    group.expect(len(set(taken)) == 1, f"the ranks have taken {taken} updates")
    await asyncio.gather(*map(group.abort, list(group.open_requests)))


@failure("unfinished-update", least_tp_alone=1, needs=_LIGHT, era=Era(since=Change.UPDATE_STAGED))
async def _unfinished_update(group: Group, _: random.Random) -> None:
    """An update is never finished; requests must fail and say so, until it is."""
    await load_all_ranks(group)
    await group.rpc("start_weight_update")
    group.reached(FAULT)
    # Such a pause needs forwards to reach its vote. A lone rank has no vote.
    if group.dp > 1:
        await group.pause("wait", may_fail_with="before the weight update has")
        group.errors.clear()
    await soon(group, group.drain())
    # A trainer may wait for /health before it sends the repair.
    await expect_health(group, True)
    expect_errors(group, "finish_weight_update has not come")
    await group.rpc("finish_weight_update")
    await expect_service(group)


async def expect_service(group: Group) -> None:
    await expect_health(group, True)
    for rank in range(group.dp):
        group.submit(rank)
    await group.drain()
    group.expect(not group.errors, f"the group does not serve again: {list(group.errors)}")


@failure(
    "retried-wake",
    needs=(Feature.GATES, Feature.FRONT_END, Feature.SLEEP, Feature.TOKEN_REFERENCE),
    kills_group=False,
    cycles=3,
)
async def _retried_wake(group: Group, rng: random.Random) -> None:
    """A wake-up fails on one rank while requests wait, and is retried."""
    victim = rng.randrange(group.dp)
    for rank in range(group.dp):
        group.submit(rank, max_tokens=200)
    await delivery()
    await group.sleep("keep")
    await group.rpc("fail_next_wake", str(victim))
    if not await group.wake_up(may_fail_with="no room to wake up"):
        group.reached(FAULT)
    await delivery()
    if rng.random() < 0.5:
        await group.resume(may_fail_with=f"rank {victim} cannot resume")
    await group.wake_up()
    await group.drain()


@failure("local-error", needs=_LIGHT, kills_group=False)
async def _local_error(group: Group, rng: random.Random) -> None:
    """Local RPCs raise on one rank, and a later update is slow; the group must go on serving."""
    victim, other = rng.sample(range(group.dp), 2)
    victim, other = victim * group.layout.workers, other * group.layout.workers
    await group.rpc("fault_in_call", "raise", str(victim), "note")
    group.submit(0, max_tokens=100)
    if not await group.rpc("note", "this", may_fail_with=INJECTED):
        group.reached(FAULT)
    await group.pause("keep")
    await group.rpc("fault_in_call", "stall", str(other), "load_version", str(STALL_SECONDS))
    await group.in_time(group.update(), STALL_SECONDS)
    # The peer is only slow in the call that fails, so the group serves again when it is done.
    await group.rpc("fault_in_call", "raise", str(victim), "note")
    await group.rpc("fault_in_call", "stall", str(other), "note", str(STALL_SECONDS))
    await group.pause("abort")
    await group.rpc("note", "that", may_fail_with=INJECTED)
    await group.in_time(asyncio.sleep(STALL_SECONDS), STALL_SECONDS)
    await expect_health(group, True)
    await group.resume()


async def _kill(role: str, group: Group, rng: random.Random) -> None:
    # vLLM watches only the engines of the front end's own node.
    rank = rng.choice(
        [r for r in range(group.dp) if not group.processes("engine", r)[0].get("node")]
    )
    [victim, *_] = group.processes(role, None if role == "coordinator" else rank)
    await group.settle()
    # A rank that is kept busy does not read the pause, which so cannot end before the kill.
    latch = group.new_latch()
    latch.touch()
    busy = group.ask(rank, "collective_rpc", "hold_at_latch", None, (str(latch),))
    busy.add_done_callback(lambda call: call.cancelled() or call.exception())
    held = await eventually(lambda: has_waiter(latch))
    pause = asyncio.create_task(group.pause("keep", may_fail_with=""))
    await delivery()
    if held and not pause.done():
        group.reached(_KILLED_DURING_PAUSE)
    group.signal(victim, signal.SIGKILL)
    await delivery()
    latch.unlink(missing_ok=True)
    reader = group.llm.engine_core.resources.output_queue_task
    # Once the front end has stopped reading answers, patience cannot bring one.
    await group.wait_until(lambda: pause.done() or reader.done(), _PATIENCE_SECONDS)
    group.expect(not await pause, f"the pause succeeded although the {role} was dead")
    # The RPC in which the rank was held must end too.
    await asyncio.wait([busy])


@failure("silent-death", _KILLED_DURING_PAUSE, least_tp_alone=1)
async def _engine_death(group: Group, rng: random.Random) -> None:
    """The engine is killed during an RPC and a pause, which must end within 30 s."""
    await _kill("engine", group, rng)


@failure("worker-death", _KILLED_DURING_PAUSE, least_tp_alone=2)
async def _worker_death(group: Group, rng: random.Random) -> None:
    """The worker is killed during an RPC and a pause, which must end within 30 s."""
    await _kill("worker", group, rng)


@failure("coordinator-death", _KILLED_DURING_PAUSE)
async def _coordinator_death(group: Group, rng: random.Random) -> None:
    """The coordinator is killed during an RPC and a pause, which must end within 30 s."""
    await _kill("coordinator", group, rng)


@failure("idle-node-death", "killed-while-idle", needs=_HEADLESS)
async def _idle_node_death(group: Group, _: random.Random) -> None:
    """An idle headless node is killed; a request to its rank must fail within 30 s."""
    await group.settle()
    for process in group.node_of(group.dp - 1):
        group.signal(process, signal.SIGKILL)
    await delivery()
    group.reached("killed-while-idle")
    request = group.open_requests[group.submit(group.dp - 1)]
    await group.wait_until(request.done, _PATIENCE_SECONDS)
    await request
