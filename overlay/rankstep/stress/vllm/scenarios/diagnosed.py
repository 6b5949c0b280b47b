"""Hangs that the ranks' records must name within 15 s, and slow work that they must not.

Each hang stands for a kind of public report.
"""

from __future__ import annotations

import asyncio
import contextlib
import re
import signal
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from rankstep.diagnosis.folder import RecordFolder
from rankstep.diagnosis.verdict import group_as_data
from rankstep.errors import UsageError
from rankstep.patching.settings import read_record_folder
from rankstep.stress.target import Feature
from rankstep.stress.vllm import layout
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.layout import KV_CONNECTOR, WEIGHT_TRANSFER
from rankstep.stress.vllm.scenarios.scenario import Cycle, Scenario, scenario
from rankstep.stress.vllm.transfer import Transfer

_NEEDS = (Feature.MODEL_RUNNER, Feature.RECORDS, Feature.FRONT_END, Feature.RESTARTS)
_MOST_SECONDS = 15
# The least that `probe --patience` takes.
_PATIENCE = 12
# Past the time after which ranks count as stalled.
_SLOW_SECONDS = 14
_START_SECONDS = 240
_tasks: set[asyncio.Task[Any]] = set()
# It brings the hang about, and returns words that the verdict must have. `{}` is the victim.
Fault = Callable[[Group], Awaitable[list[str]]]


def record_folder() -> RecordFolder:
    folder = read_record_folder()
    assert folder, "the scenario needs records"
    return RecordFolder(folder)


def _named(name: str, **settings: Any) -> Callable[[Fault], Scenario]:
    """Make a scenario of a fault, whose docstring says what happens."""
    return lambda fault: _scenario(name, fault.__doc__ or name, fault, **settings)


def _scenario(name: str, what: str, fault: Fault, **settings: Any) -> Scenario:
    async def cycle(group: Group, _: Random) -> None:
        await _expect_verdict(group, await fault(group))

    summary = f"{what[0].lower()}{what[1:].rstrip('.')}; diagnose must name it"
    settings |= {"kills_group": True}
    return Scenario(f"named-{name}", summary, ("fault",), 1, cycle, _NEEDS, **settings)


async def _expect_verdict(group: Group, words: list[str]) -> None:
    group.reached("fault")
    worker = f"worker {group.layout.tp - 1} of " if group.layout.tp > 1 else ""
    wanted = [word.format(f"{worker}rank {group.dp - 1}") for word in words]
    began, folder, is_hang, said = time.monotonic(), record_folder(), False, "nothing"
    while time.monotonic() - began < _MOST_SECONDS and not is_hang:
        group.history.record("waiting")
        with contextlib.suppress(UsageError):
            diagnosis = await asyncio.to_thread(folder.diagnose)
            verdict = group_as_data(diagnosis.hang or diagnosis.verdicts[-1])
            said = f"{verdict['state']}: {verdict['verdict']}"
            # The overlay's own time limit is short here, and runs out before a stall counts.
            is_early = "fail their callers" in said and verdict["state"] != "dead"
            is_overdue = verdict["state"] == "waiting" and verdict["still_seconds"] >= _PATIENCE
            is_hang = is_overdue or bool(diagnosis.hang and not is_early)
    seconds = round(time.monotonic() - began, 1)
    group.history.record("named", seconds=seconds, verdict=said)
    is_right = is_hang and all(word in said for word in wanted)
    group.expect(is_right, f"diagnose was to name {wanted}, and said {said}")
    group.expect(seconds <= _MOST_SECONDS or not is_right, f"diagnose took {seconds} s")


def _victim(group: Group) -> str:
    """The last worker, which under TP is not the one that answers its engine."""
    return str(group.dp * group.layout.tp - 1)


def _begin(call: Coroutine[Any, Any, Any]) -> None:
    _tasks.add(asyncio.create_task(call))


def _in_step(name: str, what: str, fault: str, *words: str) -> Scenario:
    async def strike(group: Group) -> list[str]:
        if fault == "size":
            await group.rpc("reduce_other_size", _victim(group))
        else:
            await group.rpc("fault_in_step", fault, _victim(group))
        for rank in range(group.dp):
            group.submit(rank, max_tokens=200)
        return list(words)

    return _scenario(name, what, strike)


def _at_start(name: str, what: str, variant: str, *words: str) -> Scenario:
    async def wait(group: Group) -> list[str]:
        mark = Path(layout.START_FAULT)
        await group.wait_until(mark.exists, _START_SECONDS)
        mark.unlink()
        return list(words)

    return _scenario(name, what, wait, variant=variant)


_IN_WORKERS = (
    _in_step("skip", "a worker skips a layer's collectives", "skip", "{}", "never came"),
    _in_step("extra", "a worker makes one more collective", "extra", "{}", "_reduce_once_more"),
    _in_step("size", "a worker reduces another size", "size", "{} entered all_reduce of 4096"),
    _in_step("stuck", "a worker stops in a step", "stall", "{} never came", "_stall"),
    _in_step("raise", "a worker raises in a step", "raise", "{} raised MemoryError"),
    _in_step("kill", "a worker is killed in a step", "kill", "{} has died"),
    _at_start(
        "start",
        "a worker skips a barrier as it loads",
        layout.SKIPPED_BARRIER,
        *("barrier", "in load_model", "never came", "{}"),
    ),
    _at_start(
        "address",
        "a worker starts with the wrong rendezvous",
        layout.WRONG_ADDRESS,
        *("in a rendezvous", "in init_device"),
    ),
)


@_named("update", least_tp_alone=2)
async def _update_raises(group: Group) -> list[str]:
    """An update raises on one worker before its collective."""
    await group.pause("keep")
    # This exception is over, and must not be taken for the cause.
    await group.rpc("echo", "old", str(group.layout.tp - 1), may_fail_with="cannot say old")
    await group.rpc("fault_in_call", "raise", _victim(group), "load_version")
    _begin(group.update(may_fail_with=""))
    return ["{} raised MemoryError", "in load_version"]


@_named("kv-load", variant=KV_CONNECTOR, least_tp_alone=1)
async def _kv_never_loads(group: Group) -> list[str]:
    """A KV load never ends."""
    group.submit(group.dp - 1, prompt_length=layout.REMOTE_PROMPT_LENGTH)
    return [f"a request waits for a KV transfer on rank {group.dp - 1}"]


@_named("kv-lease", variant=KV_CONNECTOR, least_tp_alone=1)
async def _kv_never_read(group: Group) -> list[str]:
    """A pause waits for KV blocks that nobody reads."""
    group.submit(group.dp - 1, prompt_length=layout.LEASED_PROMPT_LENGTH)
    await group.drain()
    _begin(group.pause("keep"))
    return [f"a pause waits for a KV transfer on rank {group.dp - 1}"]


@_named("no-trainer", variant=WEIGHT_TRANSFER)
async def _trainer_never_joins(group: Group) -> list[str]:
    """The trainer never joins."""
    _begin(Transfer(group).join(trainer_size=0, may_fail_with=""))
    return ["(rendezvous)", "outside", "in init_weight_transfer_engine"]


@_named("same-place", variant=WEIGHT_TRANSFER)
async def _same_place_twice(group: Group) -> list[str]:
    """Two workers join as one member."""
    _begin(Transfer(group).join(info={"ignores_dp_rank": True}, may_fail_with=""))
    return ["have each joined as member 1"]


@_named("half-sent", variant=WEIGHT_TRANSFER)
async def _trainer_stops_sending(group: Group) -> list[str]:
    """The trainer stops sending."""
    transfer = Transfer(group)
    await transfer.join()
    await group.pause("keep")
    await transfer.start()
    _begin(transfer.send(1, 0, sent=2, may_fail_with=""))
    return ["collective 3 (broadcast", f"a group of {transfer.size}", "in update_weights"]


def _any_worker(group: Group, rng: Random) -> str:
    return str(rng.randrange(group.dp * group.layout.tp))


async def _slow_step(how: str, group: Group, rng: Random) -> None:
    await group.rpc("fault_in_step", how, _any_worker(group, rng), str(_SLOW_SECONDS))
    for rank in range(group.dp):
        group.submit(rank, topic=rank)
    await group.drain()


async def _slow_load(group: Group, rng: Random) -> None:
    await group.pause("keep")
    victim = _any_worker(group, rng)
    await group.rpc("fault_in_call", "stall", victim, "load_version", str(_SLOW_SECONDS))
    await group.update()
    await group.resume()


async def _long_pause(group: Group, rng: Random) -> None:
    request = group.submit(rng.randrange(group.dp), max_tokens=30)
    await eventually(lambda: group.begun(request))
    await group.pause("keep")
    await asyncio.sleep(_SLOW_SECONDS)
    said = (await asyncio.to_thread(record_folder().glance)).verdicts[0].line
    is_right = re.search(rf"for 1\d s now; waiting requests: {len(group.open_requests)}", said)
    group.expect(is_right, f"diagnose lacks the pause's age or its requests: {said}")
    await group.resume()
    await group.drain()


async def _late_kv_transfer(group: Group, rng: Random) -> None:
    rank, topic = rng.randrange(group.dp), rng.randrange(100, 10_000)
    request = group.submit(rank, topic=topic, prompt_length=layout.REMOTE_PROMPT_LENGTH)
    await asyncio.sleep(_SLOW_SECONDS)
    group.expect(request in group.open_requests, "the request did not wait for its transfer")
    await group.abort(request)
    await group.settle()


async def _stopped_process(group: Group, rng: Random) -> None:
    process = rng.choice(group.processes(rng.choice(["engine", "worker"]), rng.randrange(group.dp)))
    group.submit(0, max_tokens=100)
    group.signal(process, signal.SIGSTOP)
    await asyncio.sleep(_SLOW_SECONDS)
    group.signal(process, signal.SIGCONT)
    await group.drain()


# Healthy things that take long, one for each cycle in turn.
_SLOW_WORK: dict[str, Cycle] = {
    "compile": partial(_slow_step, "compile"),
    "slow-load": _slow_load,
    "late-kv-transfer": _late_kv_transfer,
    "long-pause": _long_pause,
    "compiler-process": partial(_slow_step, "run-compiler"),
    "long-computation": partial(_slow_step, "compute"),
    "held-gil": partial(_slow_step, "hold-gil"),
    "stopped-process": _stopped_process,
}


@scenario("awkward-load", "long-wait", cycles=len(_SLOW_WORK), needs=_NEEDS, variant=KV_CONNECTOR)
async def _awkward_load(group: Group, rng: Random) -> None:
    """Long compiles, loads, pauses and KV transfers; diagnose must see no hang."""
    name, work = list(_SLOW_WORK.items())[next(group.turns) % len(_SLOW_WORK)]
    running, folder = asyncio.ensure_future(work(group, rng)), record_folder()
    for _ in range(10 * _SLOW_SECONDS):
        diagnoses = [await asyncio.to_thread(look) for look in (folder.diagnose, folder.glance)]
        for verdict in (verdict for each in diagnoses for verdict in each.verdicts):
            state = verdict.finding.state
            group.history.record("verdict", state=state.value, during=name)
            group.expect(not state.is_hang, f"a false alarm during {name}: {verdict.line}")
        if running.done():
            break
    await running
    group.reached("long-wait")
