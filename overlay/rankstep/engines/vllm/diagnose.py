"""Who waits for whom among vLLM's ranks, from how many forwards and RPCs each has entered.

Their states and last control messages then tell which hazard a hang is.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from rankstep.diagnosis.record import (
    CYCLE_BEATS,
    PATIENT_BEATS,
    STALLED_BEATS,
    Event,
    Finding,
    Record,
    Role,
    Rules,
    State,
    group_by,
    name_ranks,
    say_of,
)
from rankstep.recorder import BEAT_SECONDS, FORWARD, IDLE, RPC, STALL_BEATS, STARTING
from rankstep.recorder.activity import POLLS, Frame

_PLACES = {
    FORWARD: "a forward",
    "dummy": "a dummy batch",
    "vote": "the all-reduce that ends a wave",
    "barrier": "the resume barrier",
    RPC: "collective_rpc",
    "call": "a control call",
    STARTING: "its start-up",
}
_FORWARDS = ("execute_model", "execute_dummy_batch", "sample_tokens")
_WORKER_LOOP = ("worker_busy_loop", "_execute_worker_rpc")
# The innermost of these that is on an engine's stack gives its place.
_ENGINE_PLACES = {
    "resume_scheduler": "barrier",
    "_has_global_unfinished_reqs": "vote",
    "collective_rpc": RPC,
    "execute_dummy_batch": "dummy",
    "_process_engine_step": FORWARD,
    "_handle_client_request": "call",
    "_process_input_queue": IDLE,
    "run_busy_loop": FORWARD,
}
_STEPPING = (FORWARD, "dummy", "vote")
# Twice the longest stretch between two votes.
_SPINNING_STEPS = 64


class _EngineFacts(TypedDict, total=False):
    """What a verdict rests on. A record may have more."""

    rpcs: int
    pauses: int
    paused: bool
    paused_beats: int
    requests: int
    unserved_beats: int
    kv_waiter: str
    kv_beats: int
    pausing: bool
    voted: bool
    pauses_by_vote: bool
    asleep: bool
    separate_servers: bool | None
    failed_workers: list[int]
    trouble: str
    awaits: str
    awaits_seconds: float


class _Position(NamedTuple):
    """Where a rank is, and how many forwards and RPCs it has entered."""

    place: str
    forwards: int
    rpcs: int


def describe(record: Record) -> str:
    place = _PLACES.get(record.now.place, record.now.place)
    return f"{place} ({record.now.detail})" if record.now.detail else place


def judge(records: list[Record]) -> Finding:
    if starting := [record.rank for record in records if record.now.place == STARTING]:
        return Finding(State.SLOW, say_of(starting, "is starting", "are starting"))
    if trouble := next(filter(None, (record.fact("trouble") for record in records)), ""):
        has_failed = any(record.has_failed for record in records)
        is_dead = has_failed or trouble.endswith(("has died", "has gone"))
        state = State.DEAD if is_dead else State.DEADLOCKED
        return Finding(state, f"the ranks fail their callers, because {trouble}")
    finding = _judge_loops(records)
    if not finding.state.is_hang:
        return _judge_own_waits(records) or finding
    ends_by_a_call = finding.hazard in ("one-by-one", "retried-pause")
    has_idle_rank = any(record.now.place == IDLE for record in records)
    if records[0].fact("separate_servers") and (ends_by_a_call or has_idle_rank):
        return replace(finding, doubt="the other servers may yet be sent the same call")
    return finding


def _judge_own_waits(records: list[Record]) -> Finding | None:
    waiting = [r for r in records if r.fact("awaits") and r.now.barren >= STALL_BEATS]
    seconds = min((record.fact("awaits_seconds") or 0 for record in waiting), default=0)
    if seconds < STALL_BEATS * BEAT_SECONDS:
        return None
    who = say_of((record.rank for record in waiting), "waits", "wait")
    summary = f"{who} in rankstep, for {waiting[0].fact('awaits')}"
    peers_rest = all(r.fact("awaits") or r.now.place == IDLE for r in records)
    is_stalled = peers_rest and seconds >= STALLED_BEATS * BEAT_SECONDS
    return Finding(State.STALLED if is_stalled else State.SLOW, summary, seconds=seconds)


def _judge_loops(records: list[Record]) -> Finding:
    if stuck := [r for r in records if r.fact("failed_workers") and r.now.still >= CYCLE_BEATS]:
        summary = f"worker {stuck[0].fact('failed_workers')[0]} of rank {stuck[0].rank} has raised"
        summary += f", and its engine waits for another worker in {describe(stuck[0])}"
        return Finding(State.DEADLOCKED, summary, "hidden-worker-error", raised=summary)
    if transfer := _judge_kv_transfers(records):
        return transfer
    if all(record.now.place == IDLE for record in records):
        if paused := [record for record in records if record.fact("paused")]:
            return Finding(State.PAUSED, _describe_pause(paused))
        return Finding(State.IDLE, "no rank has work")
    # A rank that cannot be seen may be the one with work.
    spins = all(not record.now.still and record.now.barren >= PATIENT_BEATS for record in records)
    count = min(record.now.barren_steps for record in records)
    if len(records) == records[0].size and spins and count > _SPINNING_STEPS:
        summary = f"all ranks have run {count} dummy batches, and none a real one"
        return Finding(State.SPINNING, summary, _name_spinning(records))
    if all(record.now.still < 2 for record in records if record.now.place != IDLE):
        return Finding(State.RUNNING, "the ranks are stepping")
    return _judge_standstill(records)


def _judge_kv_transfers(records: list[Record]) -> Finding | None:
    """Steps go on meanwhile, so only tokens count as progress."""
    waiting = [record for record in records if record.fact("kv_waiter")]
    waited = max((record.fact("kv_beats") or 0 for record in waiting), default=0)
    beats = min(waited, *(record.fact("unserved_beats") or 0 for record in records))
    if beats < STALL_BEATS:
        return None
    ranks, seconds = name_ranks(record.rank for record in waiting), beats * BEAT_SECONDS
    summary = f"{waiting[0].fact('kv_waiter')} waits for a KV transfer on {ranks}"
    summary += f", and no rank has computed a token for {seconds:.0f} s"
    return Finding(State.WAITING, summary, seconds=seconds)


def _describe_pause(paused: list[Record]) -> str:
    summary = say_of((record.rank for record in paused), "is paused", "are paused")
    if beats := max(record.fact("paused_beats") or 0 for record in paused):
        requests = sum(record.fact("requests") or 0 for record in paused)
        summary += f", for {beats * BEAT_SECONDS:.0f} s now; waiting requests: {requests}"
    return summary


def _position_of(record: Record) -> _Position:
    forwards = record.now.steps + (record.now.place in (FORWARD, "dummy"))
    return _Position(record.now.place, forwards, record.fact("rpcs") or 0)


def _judge_standstill(records: list[Record]) -> Finding:
    # Ranks in one position are judged once, so that a thousand cost no more than two.
    alike = group_by(records, _position_of)
    awaited = {own: [other for other in alike if _waits(own, other)] for own in alike}
    ranks = {position: [record.rank for record in same] for position, same in alike.items()}
    peers = {own: [rank for other in awaited[own] for rank in ranks[other]] for own in alike}
    waiting = {own: say_of(ranks[own], "waits", "wait") for own in alike if own.place != IDLE}
    waits = [f"{waiting[own]} for {name_ranks(peers[own])}" for own in alike if peers[own]]
    places = [f"{who} in {describe(alike[own][0])}" for own, who in waiting.items()]
    places += [say_of(ranks[own], "is idle", "are idle") for own in alike if own not in waiting]
    summary = ", ".join(places[:6])
    in_cycle = any(own in awaited[other] for own in awaited for other in awaited[own])
    # An RPC that an idle peer has not been sent may well be a local one.
    stranded = [p for p in alike if p.place != RPC and any(o.place == IDLE for o in awaited[p])]
    is_overdue = any(min(r.now.still for r in alike[own]) >= PATIENT_BEATS for own in stranded)
    if min(record.now.still for record in records) >= CYCLE_BEATS and (in_cycle or is_overdue):
        return Finding(State.DEADLOCKED, summary, _name_deadlock(records), waits)
    return Finding(State.SLOW, summary, None, waits)


def _waits(own: _Position, other: _Position) -> bool:
    if own.place == IDLE or own == other:
        return False
    # A worker runs its calls in order, so all of them wait behind a forward that a peer lacks.
    if own.forwards > other.forwards:
        return True
    if own.place == RPC:
        behind = other.forwards > own.forwards
        return behind if other.place == RPC else other.rpcs < own.rpcs
    return own.place in ("vote", "barrier") and other.place != own.place


def _hazard_after_death(records: list[Record]) -> str | None:
    """It takes a rank that is in a control call, or steps towards a pause."""
    for record in records:
        place, last = record.now.place, record.events[-1]["what"] if record.events else ""
        if (
            place in (RPC, "barrier")
            or last == "pause"
            or (place != IDLE and record.fact("paused"))
        ):
            return "silent-death"
    return None


def _name_spinning(records: list[Record]) -> str | None:
    if any(pausing := [record.fact("pausing") for record in records]):
        return None if all(pausing) else _name_lone_pause(records)
    return "kept-request-stalls" if all(map(_kept_through_a_clearing, records)) else None


def _name_deadlock(records: list[Record]) -> str | None:
    places = {record.now.place for record in records}
    if "barrier" in places:
        return _name_lone_resume(records)
    if any(record.fact("pausing") for record in records) and (name := _name_lone_pause(records)):
        return name
    if RPC in places and not any(record.fact("paused") for record in records):
        return "unpaused-rpc"
    if not records[0].fact("pauses_by_vote"):
        return _name_before_votes(records)
    if not places.intersection(_STEPPING) or IDLE not in places:
        return None
    if any(_in_last_pause(record, "abort") for record in records):
        return "abort-while-paused"
    idle = [record for record in records if record.now.place == IDLE]
    return "request-races-resume" if any(_in_last_pause(r, "start wave") for r in idle) else None


def _name_lone_resume(records: list[Record]) -> str | None:
    resumes = [(record, _last(record, "resume", "wake up")) for record in records]
    latest = max(resume.get("step", -1) for _, resume in resumes)
    for record, resume in resumes:
        # Only if no later vote has made it a thing of the past.
        votes = sum(event["what"] == "wave ends" for event in _since(record, resume))
        if resume.get("pausing") and votes <= 1:
            return "resume-overlaps-pause"
        if resume.get("paused") is False and resume["step"] == latest:
            return "duplicate-resume"
    return "one-by-one" if records[0].fact("separate_servers") else None


def _name_lone_pause(records: list[Record]) -> str | None:
    again = any(record.fact("pausing") and record.fact("voted") for record in records)
    uneven = len({record.fact("pauses") for record in records}) > 1
    if records[0].fact("separate_servers") and uneven:
        return "retried-pause" if again else "one-by-one"
    return "overlapping-pause" if again else None


def _name_before_votes(records: list[Record]) -> str | None:
    for record in (record for record in records if record.now.place not in _STEPPING):
        resume, abort, steps = _last(record, "resume"), _last(record, "abort"), record.now.steps
        if record.fact("paused") and resume.get("held") and resume["step"] == steps:
            return "back-to-back"
        if record.now.place == IDLE and abort.get("paused") is False and abort["step"] == steps:
            return "abort-races-wave"
    return "pause-rpc" if any(record.fact("paused") for record in records) else None


def _kept_through_a_clearing(record: Record) -> bool:
    """Such a request stays stalled through later pauses, until one aborts it."""
    clearing = _last(record, "pause", mode="keep", clear="True")
    return bool(clearing) and all(e.get("mode") != "abort" for e in _since(record, clearing))


def _since(record: Record, event: Event) -> list[Event]:
    return list(itertools.takewhile(lambda each: each is not event, reversed(record.events)))


def _last(record: Record, *kinds: str, **details: object) -> Event:
    events = (event for event in reversed(record.events) if event["what"] in kinds)
    return next((event for event in events if event.items() >= details.items()), {})


def _in_last_pause(record: Record, what: str) -> bool:
    """Whether `what` reached the paused rank, which has ended no wave since."""
    event = _last(record, what, paused=True)
    return bool(event) and event["step"] >= _last(record, "wave ends").get("step", 0)


def read_stack(stack: Sequence[Frame]) -> Role | None:
    """For a job without records: which of vLLM's processes this is, and where."""
    # A forked worker has its engine's frames below its own.
    names = [frame.function for frame in stack if "/rankstep/engines/" not in frame.file]
    if any(f.function == "worker_main" and "/v1/executor/" in f.file for f in stack):
        return True, *_place_worker(names[: names.index("worker_main")]), "worker_main.rank"
    own = [frame.function for frame in stack if frame.file.endswith("/v1/engine/core.py")]
    if not {"run_engine_core", "run_busy_loop"}.intersection(own):
        return None
    place = next((_ENGINE_PLACES[name] for name in own if name in _ENGINE_PLACES), STARTING)
    return False, place, "", "run_engine_core.dp_rank"


def _place_worker(names: list[str]) -> tuple[str, str]:
    if not (loop := [at for at, name in enumerate(names) if name in _WORKER_LOOP]):
        return IDLE if "wait_until_ready" in names else STARTING, ""
    # The outermost first.
    called = names[: loop[0]][::-1]
    if not called or called[0] in POLLS:
        return IDLE, ""
    if forwards := [name for name in called if name in _FORWARDS]:
        return FORWARD, forwards[0]
    return RPC, next((name for name in called if name != "wrapper"), "")


RULES = Rules(_EngineFacts, judge, describe, _hazard_after_death, read_stack)
