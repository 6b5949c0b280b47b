"""Gates that force one order of messages, and the evidence that it came about.

They only delay. No method of vLLM is touched: a process is stopped, or a worker is kept busy.
"""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from rankstep.stress.group import Group, eventually
from rankstep.stress.history import Reader


class Sightings:
    """The places that each rank's worker has entered since this object was made."""

    def __init__(self, group: Group) -> None:
        self._reader = Reader(group.history_path, from_now=True)
        self._places: dict[int, set[str]] = {rank: set() for rank in range(group.dp)}

    def __enter__(self) -> Sightings:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    def on(self, rank: int) -> set[str]:
        for event in self._reader.new_events():
            if event["kind"] == "enter":
                self._places[event["rank"]].add(event["place"])
        return self._places[rank]

    def on_peers_of(self, rank: int) -> set[str]:
        return {place for peer in self._places if peer != rank for place in self.on(peer)}


@asynccontextmanager
async def coordinator_held(group: Group) -> AsyncIterator[None]:
    """Every START_DP_WAVE that is due meanwhile arrives late."""
    pid = group.llm.engine_core.resources.coordinator.proc.pid
    group.history.record("gate", what="coordinator", held=True)
    os.kill(pid, signal.SIGSTOP)
    try:
        await eventually(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
        yield
    finally:
        group.history.record("gate", what="coordinator", held=False)
        os.kill(pid, signal.SIGCONT)


@asynccontextmanager
async def rank_busy(group: Group, rank: int) -> AsyncIterator[None]:
    """What is sent to the rank meanwhile reaches its loop in one burst."""
    latch = Path(f"busy-{rank}").absolute()
    latch.touch()
    with Sightings(group) as seen:
        held = group.ask(rank, "collective_rpc", "wait_while_exists", None, (str(latch),))
        await eventually(lambda: "gate" in seen.on(rank))
    try:
        yield
    finally:
        latch.unlink()
        await held


async def confirm_paused(group: Group, ranks: list[int]) -> bool:
    """Whether these engines say in time that they are paused, having read all sent before."""

    async def ask_until_paused(rank: int) -> None:
        while not await group.ask(rank, "is_scheduler_paused"):
            await asyncio.sleep(0.002)

    asking = asyncio.gather(*map(ask_until_paused, ranks))
    confirmed = await eventually(asking.done)
    asking.cancel()
    return confirmed
