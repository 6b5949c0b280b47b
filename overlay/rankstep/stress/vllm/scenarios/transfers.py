"""Weight updates through vLLM's own calls, from a trainer's process, that go well and badly."""

from __future__ import annotations

import asyncio
import functools
import random
from weakref import WeakKeyDictionary

from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import Sightings, delivery
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.layout import INJECTED, WEIGHT_TRANSFER
from rankstep.stress.vllm.scenarios.failures import (
    ANY_ERROR,
    FAULT,
    draw_victim,
    expect_errors,
    expect_health,
    expect_service,
    failure,
    load_all_ranks,
    soon,
)
from rankstep.stress.vllm.transfer import Transfer

_JOINED: WeakKeyDictionary[Group, Transfer] = WeakKeyDictionary()
_NEEDS = (Feature.MODEL_RUNNER, Feature.TOKEN_REFERENCE, Feature.FRONT_END, Feature.RESTARTS)
_scenario = functools.partial(failure, cycles=2, needs=_NEEDS, variant=WEIGHT_TRANSFER)


async def joined_trainer(group: Group) -> Transfer:
    if group not in _JOINED:
        _JOINED[group] = Transfer(group)
        await _JOINED[group].join()
    return _JOINED[group]


def forget_trainer(group: Group) -> None:
    _JOINED.pop(group).end()


@_scenario("transfer", least_tp_alone=1, kills_group=False)
async def _unpaused(group: Group, rng: random.Random) -> None:
    """A trainer updates a running group."""
    transfer, version = await joined_trainer(group), next(group.versions)
    for rank in range(group.dp):
        group.submit(rank, topic=rng.randrange(8), max_tokens=40)
    await delivery()
    group.reached(FAULT)
    await transfer.start()
    with Sightings(group) as seen:
        for part in range(len(transfer.parts)):
            await transfer.send(version, part)
        forwards = [p for rank in range(group.dp) for p in seen.on(rank) if p != "update"]
    group.expect(not (transfer.has_stages and forwards), f"{len(forwards)} forwards ran within it")
    await transfer.finish(version=version)
    group.submit(0)
    await group.drain()


@_scenario("transfer-retried", least_tp_alone=2)
async def _raises_then_retried(group: Group, rng: random.Random) -> None:
    """It fails on one rank, and is repeated."""
    # The last call fails, so the trainer has sent everything and no rank is blocked.
    transfer, (victim, name) = await joined_trainer(group), draw_victim(group, rng)
    method = "finish_weight_update" if transfer.has_stages else "reload_weights"
    await group.pause("abort")
    await group.rpc("fault_in_call", "raise", victim, method)
    group.reached(FAULT)
    if transfer.has_stages:
        await transfer.update(**ANY_ERROR)
    else:
        await group.rpc(method, **ANY_ERROR)
    await group.resume(**ANY_ERROR)
    group.expect(len(group.errors) == 2, "a group with half-updated weights has resumed")
    expect_errors(group, name, INJECTED)
    await transfer.finish(**ANY_ERROR)
    group.errors.clear()
    await transfer.update()
    await group.resume()
    await expect_service(group)


@_scenario("trainer-absent")
async def _absent(group: Group, _: random.Random) -> None:
    """The trainer never joins."""
    await _join_badly(group, more_members=None)


@_scenario("trainer-size")
async def _wrong_size(group: Group, _: random.Random) -> None:
    """It expects one more member."""
    await _join_badly(group, more_members=1)


async def _join_badly(group: Group, more_members: int | None) -> None:
    transfer = Transfer(group)
    await load_all_ranks(group)
    group.reached(FAULT)
    size = 0 if more_members is None else transfer.size + more_members
    await soon(group, transfer.join(trainer_size=size, **ANY_ERROR))
    await soon(group, asyncio.gather(group.pause("keep", **ANY_ERROR), group.drain()))
    await expect_health(group, False)
    expect_errors(group, "init_weight_transfer_engine", "trainer at 127.0.0.1", "has not joined")


@_scenario("trainer-dies")
async def _dies(group: Group, _: random.Random) -> None:
    """It dies while it sends."""
    await _fail_trainer(group, "kill")


@_scenario("trainer-vanishes")
async def _vanishes(group: Group, _: random.Random) -> None:
    """It dies, and its connections stay open as under NCCL."""
    await _fail_trainer(group, "vanish")


async def _fail_trainer(group: Group, fault: str) -> None:
    transfer = await joined_trainer(group)
    await load_all_ranks(group)
    transfer.tell_trainer("fault", fault)
    group.reached(FAULT)
    await soon(group, transfer.update(**ANY_ERROR))
    group.expect(all("trainer" in e for e in group.errors), f"no trainer in {list(group.errors)}")
    await group.in_time(group.drain(), 2 * group.failure_seconds)
    # Workers that have left the transfer can take a new trainer's update.
    await expect_health(group, fault == "kill")
    expect_errors(group, "update_weights")
