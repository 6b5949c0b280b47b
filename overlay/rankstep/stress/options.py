"""What a stress run was asked to do."""

from __future__ import annotations

from dataclasses import dataclass

# An arm is the code under test: one of these two, or the name of a negative control.
STOCK = "stock"
OVERLAY = "overlay"


@dataclass(frozen=True)
class Options:
    scenarios: tuple[str, ...]
    arms: tuple[str, ...]
    dp: int = 2
    seed: int = 0
    cycles: int | None = None
    seconds: float | None = None
    async_scheduling: bool = True
    start_method: str = "fork"
