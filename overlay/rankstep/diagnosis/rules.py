"""What an engine's folder tells the diagnosis, in its `diagnose.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from rankstep import registry
from rankstep.diagnosis.record import Finding, Record


@dataclass(frozen=True)
class Rules:
    """How to read one engine's records."""

    # A TypedDict of the facts that the other rules read.
    facts: type
    # For a group whose ranks all live.
    judge: Callable[[list[Record]], Finding]
    # Where a rank is, in words.
    describe: Callable[[Record], str]
    # The hazard, if any, that keeps a group waiting after one of its ranks has died.
    hazard_after_death: Callable[[list[Record]], str | None] = lambda records: None
    # The fixes that a rank's record lists when these are in force.
    as_recorded: Callable[[tuple[str, ...]], list[str]] = list


def rules_for(engine: str) -> Rules:
    rules: Rules = registry.load(engine, "diagnose").RULES
    return rules
