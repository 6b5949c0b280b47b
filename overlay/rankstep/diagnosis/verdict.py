"""The verdict on one group of ranks, and what to do about it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rankstep.diagnosis.record import (
    PATIENT_BEATS,
    Finding,
    Life,
    Record,
    State,
    name_ranks,
    say_of,
)
from rankstep.diagnosis.rules import rules_for
from rankstep.hazards import hazards_of
from rankstep.patching.settings import Mode

_FIXING_MODES = [mode.value for mode in Mode if mode.applies_fixes]


@dataclass(frozen=True)
class Verdict:
    """What was found in one group of ranks, and what to do about it."""

    records: list[Record]
    finding: Finding
    remedy: str

    @property
    def line(self) -> str:
        finding = self.finding
        unknown = "no known hazard" if finding.state.is_hang else ""
        return ": ".join(filter(None, (finding.summary, finding.hazard or unknown)))


def judge_group(records: list[Record]) -> Verdict:
    finding = _judge(records)
    return Verdict(records, finding, _remedy(finding, records))


def describe(record: Record) -> str:
    return rules_for(record.engine).describe(record)


def _judge(records: list[Record]) -> Finding:
    judge = rules_for(records[0].engine).judge
    by_life = {life: [r.rank for r in records if r.life is life] for life in Life}
    unheard = set(range(records[0].size)) - {record.rank for record in records}
    if len(by_life[Life.LIVE]) == len(records):
        finding = judge(records)
        if unheard and not finding.state.is_hang:
            absent = say_of(unheard, "has no record", "have no record")
            return replace(finding, state=State.UNCLEAR, summary=f"{finding.summary}; {absent}")
        return finding
    if by_life[Life.STOPPED]:
        return Finding(State.SLOW, say_of(by_life[Life.STOPPED], "is stopped", "are stopped"))
    gone = by_life[Life.DEAD] + by_life[Life.ENDED]
    if gone or not by_life[Life.LIVE]:
        earlier = judge([replace(r, now=r.stall or r.now) for r in records])
        if not earlier.state.is_hang and not by_life[Life.LIVE]:
            earlier = judge(records)
        if earlier.state.is_hang:
            return replace(earlier, summary=f"when last heard, {earlier.summary}")
    return _judge_loss(records, by_life)


def _judge_loss(records: list[Record], by_life: dict[Life, list[int]]) -> Finding:
    live = [record for record in records if record.life is Life.LIVE]
    failed = [r for r in records if r.life is Life.ENDED and r.ended != "shut down"]
    waited = max((record.now.still for record in live if record.now.place != "idle"), default=0)
    if dead := by_life[Life.DEAD]:
        summary = say_of(dead, "has died", "have died")
    elif failed:
        summary = f"rank {failed[0].rank} has ended with {failed[0].ended}"
    elif waited >= PATIENT_BEATS:
        ranks = by_life[Life.ENDED] + by_life[Life.SILENT]
        summary = say_of(ranks, "is gone or frozen", "are gone or frozen") + ", and a peer waits"
    elif silent := by_life[Life.SILENT]:
        summary = say_of(silent, "is not writing", "are not writing")
        return Finding(State.SLOW if waited else State.UNCLEAR, f"{summary}: stopped, or gone")
    else:
        return Finding(State.ENDED, say_of(by_life[Life.ENDED], "has shut down", "have shut down"))
    return Finding(State.DEAD, summary, rules_for(records[0].engine).hazard_after_death(records))


def _remedy(finding: Finding, records: list[Record]) -> str:
    if not finding.state.is_hang:
        return ""
    hazard = next((h for h in hazards_of(records[0].engine) if h.id == finding.hazard), None)
    if hazard is None:
        return "Restart the job, and keep this folder and the ranks' logs."
    cure = _cure(hazard.fixes, records)
    return f"{hazard.cause[0].upper()}{hazard.cause[1:]}. {cure} {hazard.advice}".strip()


def _cure(fixes: tuple[str, ...], records: list[Record]) -> str:
    if any(record.mode not in _FIXING_MODES for record in records):
        return f"Restart with RANKSTEP=on on all ranks, for {' and '.join(fixes)}."
    needed = rules_for(records[0].engine).as_recorded(fixes)
    lacking = {r.rank: [fix for fix in needed if fix not in r.fixes] for r in records}
    if missing := [fix for fix in needed if any(fix in each for each in lacking.values())]:
        ranks = name_ranks(rank for rank, each in lacking.items() if each)
        return (
            f"rankstep was on, but {ranks} ran without {' and '.join(missing)}. The lines that "
            "begin with `rankstep[` in the job's log say why; mend that, and restart."
        )
    return "Restart the job."
