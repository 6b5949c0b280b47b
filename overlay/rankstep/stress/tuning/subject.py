"""What the shared ranks and target ask of an engine's harness."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from rankstep.stress.history import Event
from rankstep.stress.tuning.checker import WarmUpChecker
from rankstep.stress.tuning.scenario import TunerScenario


class Subject(Protocol):
    """The autotuner under test."""

    @property
    def label(self) -> str: ...

    @property
    def evidence(self) -> str: ...

    @property
    def scenarios(self) -> Mapping[str, TunerScenario]: ...

    def exposed_on_stock(self) -> list[str]: ...

    def new_checker(self, begin: Event) -> WarmUpChecker: ...

    def prepare(self, scratch: Path) -> dict[str, Any]:
        """What to tell the ranks. Its `program` names their subclass of `TunerRank`."""

    def describe_wait(self, function: str) -> str:
        """What a rank with this function on its stack waits for, if that tells."""
