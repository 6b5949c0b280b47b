"""Reads a folder of records again and again. A rank lives if its count of beats goes up."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from rankstep.diagnosis.record import Life, Record
from rankstep.diagnosis.verdict import Verdict, judge_group
from rankstep.errors import UsageError
from rankstep.recorder import process
from rankstep.recorder.record_file import SUFFIX, UnreadableRecord, read_record
from rankstep.recorder.recorder import BEAT_SECONDS
from rankstep.registry import ENGINES
from rankstep.typed_json import WrongField

MAX_RECORDS = 65_536
LOOK_SECONDS = 2.2 * BEAT_SECONDS


@dataclass(frozen=True)
class Diagnosis:
    """The verdicts on all groups in a folder."""

    verdicts: list[Verdict]
    # Groups of earlier starts, which are not judged.
    earlier_groups: int
    unreadable: list[str]

    @property
    def hang(self) -> Verdict | None:
        return next((v for v in self.verdicts if v.finding.state.is_hang), None)


class RecordFolder:
    """A job's RANKSTEP_DIR, which can be diagnosed again and again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._beats: dict[Path, int] = {}
        self._looked_at: float | None = None

    def diagnose(self) -> Diagnosis:
        """Takes about a second, unless the last call did, or no rank can be writing."""
        if self._looked_at is None:
            records, unreadable = self._look()
            if all(record.life in (Life.DEAD, Life.ENDED) for record in records):
                return self._judge(records, unreadable)
        time.sleep(max(0.0, (self._looked_at or 0) + LOOK_SECONDS - time.monotonic()))
        return self._judge(*self._look())

    def _look(self) -> tuple[list[Record], list[str]]:
        if not self._path.is_dir():
            raise UsageError(f"{str(self._path)!r} is no folder; name the job's RANKSTEP_DIR")
        self._looked_at = time.monotonic()
        paths = sorted(path for path in self._path.iterdir() if path.suffix.lower() == SUFFIX)
        if len(paths) > MAX_RECORDS:
            raise UsageError(f"{str(self._path)!r} has over {MAX_RECORDS} records; remove old ones")
        records, unreadable, beats = [], [], {}
        for path in paths:
            try:
                record = Record.parse(read_record(path))
                if record.engine not in ENGINES:
                    raise UnreadableRecord(f"is of an unknown engine, {record.engine!r}")
            except UnreadableRecord as error:
                unreadable.append(f"{path.name} {error}")
            except WrongField as error:
                unreadable.append(f"{path.name} is no rank's record: {error}")
            except RecursionError:
                unreadable.append(f"{path.name} is no rank's record: it is nested too deeply")
            else:
                beats[path] = record.beat
                beating = record.beat > self._beats.get(path, record.beat)
                records.append(replace(record, life=_life_of(record, beating)))
        self._beats = beats
        return records, unreadable

    def _judge(self, records: list[Record], unreadable: list[str]) -> Diagnosis:
        if not records:
            cause = "; ".join(unreadable[:3]) or "start the job with RANKSTEP_DIR set to it"
            raise UsageError(f"{str(self._path)!r} has no rank's record: {cause}")
        by_group: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
        for record in records:
            by_group[record.engine, record.group][record.rank] = record
        groups = [[group[rank] for rank in sorted(group)] for group in by_group.values()]
        groups.sort(key=lambda group: group[0].started)
        alive = [g for g in groups if any(r.life in (Life.LIVE, Life.STOPPED) for r in g)]
        current = alive or groups[-1:]
        return Diagnosis(list(map(judge_group, current)), len(groups) - len(current), unreadable)


def _life_of(record: Record, beating: bool) -> Life:
    if record.ended:
        return Life.ENDED
    if record.machine and record.machine == process.machine():
        state, start = process.status_of(record.pid) or ("Z", "")
        if state in "ZX" or start != record.process_start:
            return Life.DEAD
        if state in "Tt":
            return Life.STOPPED
    return Life.LIVE if beating else Life.SILENT
