"""A record as the diagnosis uses it, and what a diagnosis consists of."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from types import GenericAlias
from typing import Any, TypedDict

from rankstep import registry
from rankstep.typed_json import WrongField, build

# In beats of half a second. A cycle of waits is certain; an idle peer may yet be woken.
CYCLE_BEATS = 6
PATIENT_BEATS = 13
MAX_RANKS = 65_536
Event = dict[str, Any]


class Life(str, Enum):
    """Whether a rank's process is still there."""

    LIVE = "live"
    STOPPED = "stopped"
    DEAD = "dead"
    ENDED = "ended"
    # On another machine, and not writing.
    SILENT = "silent"


class State(str, Enum):
    """What a group of ranks is doing."""

    IDLE = "idle"
    RUNNING = "running"
    PAUSED = "paused"
    SLOW = "slow"
    ENDED = "ended"
    UNCLEAR = "unclear"
    DEAD = "dead"
    SPINNING = "spinning"
    DEADLOCKED = "deadlocked"

    @property
    def is_hang(self) -> bool:
        return self in (State.DEAD, State.SPINNING, State.DEADLOCKED)


class _RecordedEvent(TypedDict):
    """What every event has. Each kind adds details of its own."""

    what: str
    step: int


@dataclass(frozen=True)
class View:
    """Where a rank is at one moment, and for how long it has not moved."""

    place: str
    detail: str
    moves: int
    steps: int
    # Beats without a change of place.
    still: int
    # Beats, and steps, since the last step that did real work.
    barren: int
    barren_steps: int
    # Each engine has its own, which its `Rules` declare.
    facts: dict[str, Any]


@dataclass(frozen=True)
class Record:
    """All that one rank has written down."""

    engine: str
    version: str
    group: str
    rank: int
    size: int
    host: str
    machine: str
    pid: int
    process_start: str
    started: float
    mode: str | None
    fixes: list[str]
    beat: int
    now: View
    stall: View | None
    events: list[Event]
    stacks: str
    ended: str
    life: Life = Life.SILENT

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Record:
        """Raises WrongField. Fields that a later version adds are left out."""
        record = build(cls, data | {"life": Life.SILENT})
        build(dict[str, list[_RecordedEvent]], {"events": record.events})
        if record.engine in registry.ENGINES:
            facts = registry.load(record.engine, "diagnose").RULES.facts
            views = {"now": record.now, "stall": record.stall}
            kind: Any = GenericAlias(dict, (str, GenericAlias(dict, (str, facts))))
            build(kind, {name: {"facts": view.facts} for name, view in views.items() if view})
        if not 0 <= record.rank < record.size <= MAX_RANKS:
            raise WrongField(f"must be from 0 to below its size, of at most {MAX_RANKS}", "rank")
        return record

    def fact(self, name: str) -> Any:
        return self.now.facts.get(name)


@dataclass(frozen=True)
class Finding:
    """The state of a group, in a word and in a sentence."""

    state: State
    summary: str
    hazard: str | None = None
    # Who waits for whom.
    waits: list[str] = field(default_factory=list)


def name_ranks(ranks: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    words = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:8]]
    single = len(runs) == 1 and runs[0][0] == runs[0][1]
    return f"rank{'s' * (not single)} {', '.join(words)}{' and more' * (len(runs) > 8)}"


def say_of(ranks: Iterable[int], one: str, several: str) -> str:
    names = name_ranks(ranks)
    return f"{names} {several if names.startswith('ranks') else one}"
