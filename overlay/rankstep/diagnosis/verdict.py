"""The verdict on one group of ranks, what to do about it, and its JSON form."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from rankstep.diagnosis.record import (
    PATIENT_BEATS,
    Finding,
    Life,
    Record,
    State,
    name_ranks,
    rules_for,
    say_of,
    say_of_all,
)
from rankstep.diagnosis.standstill import Worker, look_inside
from rankstep.hazards import hazards_of
from rankstep.patching.settings import Mode
from rankstep.recorder import BEAT_SECONDS, IDLE, STALL_BEATS, STARTING
from rankstep.recorder.activity import machine

_GONE_SECONDS = 60
_MOST_STACKS = 3
# A process's own thread is the one that rankstep's wrappers are on.
_WRAPPERS = re.compile(r"/recorder/|/engines/\w+/\w*record\.py")


@dataclass(frozen=True)
class Verdict:
    """What was found in one group of ranks, and what to do about it."""

    # Those of the engines. A node that has only workers has none.
    records: list[Record]
    finding: Finding
    remedy: str
    workers: list[Record] = field(default_factory=list)

    @property
    def line(self) -> str:
        hazard = self.finding.hazard or ("no known hazard" if self.finding.state.is_hang else "")
        return f"{self.finding.summary}: {hazard}" if hazard else self.finding.summary


def judge_group(records: list[Record]) -> Verdict:
    ranks = [record for record in records if record.worker is None]
    workers = [record for record in records if record.worker is not None]
    finding = _judge(ranks, workers)
    if records[0].elastic:
        finding = replace(finding, doubt="this job may lose ranks and go on")
    remedy = _remedy(finding, ranks or workers) if finding.state.is_hang else ""
    return Verdict(ranks, finding, remedy, workers)


def describe(record: Record) -> str:
    return rules_for(record.engine).describe(record)


def _judge_views(ranks: list[Record], workers: list[Record]) -> Finding:
    if ranks:
        outer = rules_for(ranks[0].engine).judge(ranks)
    elif all(worker.now.still >= STALL_BEATS for worker in workers):
        outer = Finding(State.IDLE, "no worker has work")
    else:
        outer = Finding(State.RUNNING, "the workers are moving")
    return look_inside(outer, ranks, workers)


def _judge(ranks: list[Record], workers: list[Record]) -> Finding:
    # A worker's engine sees it die, so a silent one has the GIL, or is about to be reported.
    records = [*ranks, *(w for w in workers if w.life is not Life.SILENT or not ranks)]
    lives = {record.life for record in records}
    any_lives = Life.LIVE in lives
    if any_lives and rules_for(records[0].engine).is_dormant(records):
        return _judge_views(ranks, workers)
    if stopped := [record for record in records if record.life is Life.STOPPED]:
        return Finding(State.SLOW, say_of_all(stopped, "is stopped"))
    if lives == {Life.LIVE}:
        return _judge_living(ranks, workers)
    if lives & {Life.DEAD, Life.ENDED} or not any_lives:
        stalls = ([replace(r, now=r.stall or r.now) for r in each] for each in (ranks, workers))
        earlier = _judge_views(*stalls)
        if not earlier.state.is_hang and not any_lives:
            earlier = _judge_views(ranks, workers)
        # Whoever waits for the dead looks stalled.
        if earlier.state.is_hang and not (earlier.state is State.STALLED and any_lives):
            doubt = "" if Life.DEAD in lives else earlier.doubt
            earlier = replace(earlier, summary=f"when last heard, {earlier.summary}", doubt=doubt)
            # Ranks that end themselves never stand still, where the exception would have shown.
            lacks_cause = "has raised" in earlier.summary and not earlier.raised
            return _with_first_error(earlier, workers) if lacks_cause else earlier
    return _judge_loss(ranks or workers, workers)


def _judge_living(ranks: list[Record], workers: list[Record]) -> Finding:
    records = ranks or workers
    if silent := [w for w in workers if w.life is Life.SILENT and w.now.still < STALL_BEATS]:
        summary, seconds = say_of_all(silent, "is not writing"), silent[0].silence
        if (outer := rules_for(records[0].engine).judge(ranks)).state.is_hang:
            return replace(outer, doubt=summary)
        if _GONE_SECONDS <= seconds < math.inf:
            return Finding(State.STALLED, summary, seconds=seconds)
        return Finding(State.SLOW, summary)
    finding = _judge_views(ranks, workers)
    unheard = set(range(records[0].size)) - {record.rank for record in records}
    # A rank that cannot be seen may be the slow one.
    if unheard and (finding.state is State.STALLED or not finding.state.is_hang):
        summary = f"{finding.summary}; {say_of(unheard, 'has no record', 'have no record')}"
        seconds = finding.seconds if finding.state is State.STALLED else 0.0
        return replace(finding, state=State.UNCLEAR, summary=summary, seconds=seconds)
    return finding


def _judge_loss(records: list[Record], workers: list[Record]) -> Finding:
    lives = Life.LIVE, Life.DEAD, Life.ENDED, Life.SILENT
    live, dead, ended, silent = ([r for r in records if r.life is life] for life in lives)
    waited = max((r.now.still for r in live if r.now.place not in (IDLE, STARTING)), default=0)
    failed = [record for record in ended if record.has_failed]
    silence = min((record.silence for record in silent), default=math.inf)
    # A process of this machine that is silent is known to be there.
    is_here = any(record.machine == machine() for record in silent)
    patience = _GONE_SECONDS if is_here else PATIENT_BEATS * BEAT_SECONDS
    # An engine that ends takes its workers with it, so only one that went before it is a cause.
    ends = {r.rank: r.written for r in failed} | {r.rank: math.inf for r in live}
    lost = [w for w in workers if w.life is Life.DEAD and w.written < ends.get(w.rank, 0)]
    doubt = ""
    if lost and not (dead or _first_error(workers)):
        dead = [min(lost, key=lambda worker: worker.written)]
    if failed and not dead:
        first = min(failed, key=lambda record: record.written)
        summary = f"rank {first.rank} has ended with {first.ended}"
    elif dead or lost:
        summary = say_of_all(dead or lost, "has died")
    elif waited >= PATIENT_BEATS and silence >= patience:
        summary = say_of_all(ended + silent or workers, "is gone or frozen, and a peer waits")
        doubt = "native code may be holding the GIL" if is_here or silence < _GONE_SECONDS else ""
    elif silent:
        summary = say_of_all(silent, "is not writing: stopped, or gone")
        return Finding(State.SLOW if waited else State.UNCLEAR, summary)
    else:
        return Finding(State.ENDED, say_of_all(ended or records, "has shut down"))
    hazard = rules_for(records[0].engine).hazard_after_death(records)
    finding = Finding(State.DEAD, summary, hazard, [], doubt, waited * BEAT_SECONDS)
    return _with_first_error(finding, workers)


def _with_first_error(finding: Finding, workers: list[Record]) -> Finding:
    if not (raised := _first_error(workers)):
        return finding
    return replace(finding, summary=f"{finding.summary}; before that, {raised}", raised=raised)


def _first_error(records: list[Record]) -> str:
    """Prefer one after which no call has succeeded. One in a collective is only a consequence."""
    errors = []
    for record in records:
        for error in (worker := Worker(record, {})).recent_errors(0):
            when = record.written - (record.beat - error["beat"]) * BEAT_SECONDS
            if not error.get("in_collective"):
                has_gone_on = error["step"] != record.now.steps
                errors.append((has_gone_on, when, worker.describe_error(error)))
    return min(errors)[-1] if errors else ""


def _remedy(finding: Finding, records: list[Record]) -> str:
    hazard = next((h for h in hazards_of(records[0].engine) if h.id == finding.hazard), None)
    if hazard is None and finding.state is State.STALLED:
        return "If what it waits for is not on its way, restart the job, and keep this folder."
    if hazard is None:
        return "Restart the job, and keep this folder and the ranks' logs."
    cure = "Restart the job."
    if {record.mode for record in records} - {mode.value for mode in Mode if mode.applies_fixes}:
        cure = f"Restart with RANKSTEP=on on all ranks, for {' and '.join(hazard.fixes)}."
    elif missing := [fix for fix in hazard.fixes if any(fix not in r.fixes for r in records)]:
        ranks = name_ranks({r.rank for r in records if set(missing) - set(r.fixes)})
        cure = (
            f"rankstep was on, but {ranks} ran without {' and '.join(missing)}. The lines that "
            "begin with `rankstep[` in the job's log say why; mend that, and restart."
        )
    return f"{hazard.cause[0].upper()}{hazard.cause[1:]}. {cure} {hazard.advice}".strip()


def group_as_data(verdict: Verdict) -> dict[str, Any]:
    first, finding = (verdict.records or verdict.workers)[0], verdict.finding
    engines = {record.rank: record for record in verdict.records}
    workers = [Worker(record, engines) for record in verdict.workers]
    stacks = {}
    if finding.state.is_hang and not finding.hazard:
        # Of one engine and one worker for each place.
        places = {describe(record): record for record in verdict.records[::-1]}
        busy = {worker.whereabouts: worker.record for worker in workers[::-1] if not worker.is_idle}
        for r in [*places.values()][:_MOST_STACKS] + [*busy.values()][:_MOST_STACKS]:
            stacks[str(r.rank) if r.worker is None else f"{r.rank}, worker {r.worker}"] = _stack(r)
    return _pick(first, "engine", "version", "group", "size") | {
        "state": finding.state.value,
        "verdict": verdict.line,
        **_pick(finding, "hazard", "waits", "raised", "divergence", "culprits"),
        "remedy": verdict.remedy,
        "proven": finding.is_proof,
        "doubt": finding.doubt if finding.state.is_hang else "",
        "still_seconds": finding.seconds,
        "workers": list(map(_worker_as_data, workers)),
        "ranks": list(map(_rank_as_data, verdict.records)),
        "stacks": {name: text for name, text in stacks.items() if text},
    }


def _pick(owner: object, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names}


def _rank_as_data(record: Record) -> dict[str, Any]:
    return _pick(record, "rank", "host", "pid", "mode", "fixes") | {
        "life": record.life.value,
        "place": describe(record),
        "wave": record.fact("wave"),
        "steps": record.now.steps,
        "pause": next(filter(record.fact, ("asleep", "pausing", "paused")), ""),
        "still_beats": record.now.still,
        "events": record.events[-12:],
    }


def _worker_as_data(worker: Worker) -> dict[str, Any]:
    counts = ("name", "members", "entered", "left")
    groups = [{name: group.get(name) for name in counts} for group in worker.groups]
    state = {"life": worker.record.life.value, "place": worker.whereabouts, "groups": groups}
    return _pick(worker.record, "rank", "worker", "host", "pid") | state


def _stack(record: Record) -> str:
    threads = [thread for thread in record.stacks.split("\n\n") if "Current thread" not in thread]
    return "\n".join([*filter(_WRAPPERS.search, threads)] or threads[-1:]).strip()
