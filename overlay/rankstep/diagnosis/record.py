"""A record as the diagnosis uses it, and what a diagnosis consists of."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypedDict, TypeVar, cast

from rankstep import registry
from rankstep.recorder.activity import Frame
from rankstep.recorder.collectives import StoredGroup, runs_of
from rankstep.typed_json import WrongField, build

# In beats of half a second. A cycle of waits is certain; an idle peer may yet be woken.
CYCLE_BEATS = 6
PATIENT_BEATS = 13
# Without proof it takes longer.
STALLED_BEATS = 24
MAX_RANKS = 65_536
Event = dict[str, Any]
# What a stack shows: whether it is a worker's, its place and detail, and the local variable that
# holds the process's number, as `FUNCTION.NAME`.
Role = tuple[bool, str, str, str]
_T = TypeVar("_T")
_K = TypeVar("_K")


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
    # For something outside the job, which may yet come.
    WAITING = "waiting"
    ENDED = "ended"
    UNCLEAR = "unclear"
    DEAD = "dead"
    SPINNING = "spinning"
    DEADLOCKED = "deadlocked"
    STALLED = "stalled"

    @property
    def is_hang(self) -> bool:
        return self in (State.DEAD, State.SPINNING, State.DEADLOCKED, State.STALLED)


class _RecordedEvent(TypedDict):
    """What every event has. Each kind adds details of its own."""

    what: str
    step: int


class _WorkerFacts(TypedDict, total=False):
    """A worker's facts are the same for every engine."""

    groups: list[StoredGroup]
    inside: int | None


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
    # Once it stands still: what its stack shows, and the line that it is at.
    doing: str = ""
    site: str = ""
    # This view's beat, and the last at which it was seen to work while it stood still.
    beat: int = 0
    worked: int | None = None

    @property
    def rested(self) -> int:
        """The beats for which it has neither moved nor worked."""
        return self.still if self.worked is None else min(self.still, self.beat - self.worked)


@dataclass(frozen=True)
class Record:
    """All that one rank's engine, or one of its workers, has written down."""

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
    # For a worker: which of its rank's it is, and how many there are.
    worker: int | None = None
    workers: int = 1
    # Whether the group can change its size while it runs.
    elastic: bool = False
    # By its own host's clock.
    written: float = 0.0
    # The seconds since it was written, if some other record tells the time.
    silence: float = math.inf

    @classmethod
    def parse(cls, data: dict[str, Any]) -> Record:
        """Raises WrongField. Fields that a later version adds are left out."""
        record = build(cls, data | {"life": Life.SILENT, "silence": math.inf})
        build(list[_RecordedEvent], record.events, "events")
        if record.engine not in registry.ENGINES:
            raise WrongField(f"names an unknown engine, {record.engine[:40]!r}", "engine")
        facts = rules_for(record.engine).facts if record.worker is None else _WorkerFacts
        for name in ("now", "stall"):
            if view := getattr(record, name):
                build(facts, view.facts, name, "facts")
        if not 0 <= record.rank < record.size <= MAX_RANKS:
            raise WrongField(f"must be from 0 to below its size, of at most {MAX_RANKS}", "rank")
        if not 0 <= (record.worker or 0) < record.workers <= MAX_RANKS:
            raise WrongField("must be from 0 to below the number of workers", "worker")
        return record

    @property
    def has_failed(self) -> bool:
        return self.ended not in ("", "shut down")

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
    # Why a hang may yet end by itself.
    doubt: str = ""
    # For how long the ranks have stood still.
    seconds: float = 0.0
    # The exception that started it, in words.
    raised: str = ""
    divergence: dict[str, Any] | None = None
    # Each is a rank and one of its workers.
    culprits: list[list[int]] = field(default_factory=list)

    @property
    def is_proof(self) -> bool:
        return self.state.is_hang and self.state is not State.STALLED and not self.doubt


@dataclass(frozen=True)
class Rules:
    """How to read one engine's records. Its `diagnose.py` defines them as `RULES`."""

    # A TypedDict of the facts that the other rules read.
    facts: type
    # For a group whose ranks all live.
    judge: Callable[[list[Record]], Finding]
    # Where a rank is, in words.
    describe: Callable[[Record], str]
    # The hazard, if any, that keeps a group waiting after one of its ranks has died.
    hazard_after_death: Callable[[list[Record]], str | None] = lambda records: None
    # None for a stack that is not one of this engine's.
    read_stack: Callable[[Sequence[Frame]], Role | None] = lambda stack: None
    # For a library inside another engine's processes: whether it has no part in what they do now.
    is_dormant: Callable[[list[Record]], bool] = lambda records: False


def rules_for(engine: str) -> Rules:
    return cast(Rules, registry.load(engine, "diagnose").RULES)


def group_by(items: Iterable[_T], key: Callable[[_T], _K]) -> dict[_K, list[_T]]:
    groups: dict[_K, list[_T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def name_ranks(ranks: Iterable[int]) -> str:
    runs = runs_of(ranks)
    noun = "rank" if len(runs) == 1 and runs[0].isdigit() else "ranks"
    return f"{noun} {', '.join(runs[:8])}{' and more' if runs[8:] else ''}"


def say_of(ranks: Iterable[int], one: str, several: str) -> str:
    names = name_ranks(ranks)
    return f"{names} {several if names.startswith('ranks') else one}"


def name_workers(records: Sequence[Record]) -> str:
    """Name a rank alone if all of its workers are meant."""
    by_rank = group_by(records, lambda record: record.rank)

    def part_of(rank: int) -> str:
        numbers = [record.worker or 0 for record in by_rank[rank]]
        part = f"{'workers' if numbers[1:] else 'worker'} {', '.join(runs_of(numbers)[:8])} of "
        return part if len(numbers) < records[-1].workers else ""

    names = [part + name_ranks(same) for part, same in group_by(sorted(by_rank), part_of).items()]
    return " and ".join(names[:3]) + (" and more" if names[3:] else "")


def say_of_all(records: Sequence[Record], phrase: str) -> str:
    """They may be of ranks or of workers. `phrase` is in the singular."""
    if re.search(" and |ranks|workers", names := name_workers(records)):
        verb, space, rest = phrase.partition(" ")
        phrase = {"is": "are", "has": "have"}.get(verb, verb.removesuffix("s")) + space + rest
    return f"{names} {phrase}"


def printable(line: str) -> str:
    """A record is a file that anyone may have written."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", line)
