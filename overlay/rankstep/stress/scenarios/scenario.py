"""What a scenario declares, and the loop that runs one."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rankstep.stress.group import Group
from rankstep.stress.options import Options


@dataclass(frozen=True)
class Scenario:
    name: str
    summary: str
    # Each must be reached at least once, or a clean run is inconclusive.
    races: tuple[str, ...]
    default_cycles: int
    cycle: Callable[[Group, random.Random], Awaitable[None]]
    # For one that forces no hazard: it runs by default only where this hazard is present.
    companion_of: str | None = None
    # Whether stock fails it only under async scheduling.
    needs_async_scheduling: bool = False

    def planned_cycles(self, options: Options) -> int | None:
        return None if options.seconds else options.cycles or self.default_cycles

    async def run(self, group: Group, options: Options) -> None:
        started = time.monotonic()
        for number in itertools.islice(itertools.count(1), self.planned_cycles(options)):
            await self.cycle(group, random.Random(f"{options.seed}/{number}"))
            group.history.record("cycle", number=number)
            if options.seconds and time.monotonic() - started >= options.seconds:
                break
        await group.drain()
        for rank in range(group.dp):
            group.submit(rank, closing=True)
        await group.settle()
        group.history.record("end")
