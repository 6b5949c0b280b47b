"""Runs one scenario against real servers, watches for a hang, and leaves them resumed."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from rankstep.diagnosis.folder import RecordFolder
from rankstep.diagnosis.summary import group_as_data
from rankstep.errors import UsageError
from rankstep.stress import history
from rankstep.stress.checker import Checker
from rankstep.stress.display import Display
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.vllm.real.access import Workload
from rankstep.stress.vllm.real.group import RealGroup
from rankstep.stress.vllm.real.preflight import Deployment
from rankstep.stress.vllm.scenarios.scenario import Scenario
from rankstep.stress.vllm.servers.http import HttpError, HttpServer

DEFAULT_TIMEOUT = 120.0
_POLL_SECONDS = 0.1
_ASK_RECORDS_AFTER = 3.0
_RESUME_SECONDS = 20


@dataclass
class Target:
    servers: Sequence[HttpServer]
    deployment: Deployment
    workload: Workload
    records: Path | None
    # Why a launched server has ended, if it has.
    cause_of_death: Callable[[], str | None] = lambda: None


async def drive(
    scenario: Scenario, arm: str, target: Target, folder: RunFolder, display: Display
) -> int:
    """Returns how often the user interrupted it."""
    options, deployment = folder.options, target.deployment
    path = folder.new_history(arm, scenario.name)
    group = RealGroup(target.servers, deployment.layout, path, target.workload, options.seed)
    group.history.record(
        "begin",
        format=history.FORMAT,
        scenario=scenario.name,
        arm=arm,
        races=scenario.races,
        kills=False,
        real_model=True,
        seed=options.seed,
        processes=[w | {"role": "worker", "fixes": deployment.fixes} for w in deployment.workers],
        **vars(deployment.layout),
    )
    checker, running = Checker(), asyncio.create_task(scenario.run(group, options))
    with _interruptible(group, display) as interrupts, contextlib.closing(group.history):
        try:
            await _watch(group, running, checker, target, folder, display, interrupts)
        finally:
            for task in (running, *group.open_requests.values()):
                task.cancel()
            await asyncio.gather(running, *group.open_requests.values(), return_exceptions=True)
            folder.add(checker.result())
    display.finished(folder.results[-1])
    return len(interrupts)


@contextlib.contextmanager
def _interruptible(group: RealGroup, display: Display) -> Iterator[list[int]]:
    """The first Ctrl-C lets the cycle end: on stock, a resume that overlaps a pause can hang."""
    interrupts: list[int] = []

    def note(number: int, _: object) -> None:
        interrupts.append(number)
        group.stopping = True

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


async def _watch(
    group: RealGroup,
    running: asyncio.Task[None],
    checker: Checker,
    target: Target,
    folder: RunFolder,
    display: Display,
    interrupts: list[int],
) -> None:
    limit, quiet = folder.options.timeout or DEFAULT_TIMEOUT, 0.0
    records, last_event = target.records and RecordFolder(target.records), time.monotonic()
    with contextlib.closing(history.Reader(group.history_path)) as reader:
        while True:
            finished = running.done()
            for event in reader.new_events():
                checker.feed(event)
                quiet, last_event = 0.0, time.monotonic()
            if checker.ending or len(interrupts) > 1:
                return None
            if finished:
                return running.result()
            hang, began = None, time.monotonic()
            if records and quiet >= min(_ASK_RECORDS_AFTER, limit):
                with contextlib.suppress(UsageError):
                    hang = (await asyncio.to_thread(records.diagnose)).hang
                quiet += min(time.monotonic() - began, 2)
            if cause := target.cause_of_death():
                group.history.record("died", error=cause)
            elif hang:
                seconds = round(time.monotonic() - last_event, 1)
                diagnosis = group_as_data(hang) | {"seconds": seconds}
                group.history.record("hang", waits=_awaited(checker), diagnosis=diagnosis)
            elif quiet >= limit:
                silence = f"nothing has returned for {limit:g} s (--timeout)"
                group.history.record("hang", waits=[*_awaited(checker), silence])
            name, planned = checker.begin["scenario"], folder.options.cycles
            state = f"{name}, ending this cycle" if interrupts else name
            display.running(checker.begin["arm"], state, checker.cycles, planned)
            await asyncio.sleep(_POLL_SECONDS)
            quiet += _POLL_SECONDS


def _awaited(checker: Checker) -> list[str]:
    calls = dict.fromkeys(call["name"] for call in checker.calls.values())
    return [f"the harness waits for {', '.join(calls) or 'requests'}"]


async def leave_resumed(servers: Sequence[HttpServer]) -> bool:
    """Whether they are resumed and serve."""

    async def resume_and_try() -> None:
        if any(await asyncio.gather(*(server.is_paused() for server in servers))):
            await asyncio.gather(*(server.resume() for server in servers))
        for server in servers:
            async for _ in server.generate("last", None, [1], 1):
                pass

    try:
        await asyncio.wait_for(resume_and_try(), _RESUME_SECONDS)
    except (aiohttp.ClientError, asyncio.TimeoutError, HttpError):
        return False
    return True
