"""Which hazard a vLLM hang is, from the ranks' states and their last control messages."""

from __future__ import annotations

from rankstep.diagnosis.record import Event, Record

_STEPPING = ("forward", "dummy", "vote")


def name_spinning(records: list[Record]) -> str | None:
    pausing = [record.fact("pausing") for record in records]
    if any(pausing):
        return _name_lone_pause(records) if not all(pausing) else None
    return "kept-request-stalls" if all(map(_kept_through_a_clearing, records)) else None


def name_deadlock(records: list[Record]) -> str | None:
    places = {record.now.place for record in records}
    if "barrier" in places:
        return _name_lone_resume(records)
    if any(record.fact("pausing") for record in records) and (name := _name_lone_pause(records)):
        return name
    if "rpc" in places and not any(record.fact("paused") for record in records):
        return "unpaused-rpc"
    if not records[0].fact("pauses_by_vote"):
        return _name_before_votes(records)
    if not places.intersection(_STEPPING) or "idle" not in places:
        return None
    if any(_in_last_pause(record, "abort") for record in records):
        return "abort-while-paused"
    idle = [record for record in records if record.now.place == "idle"]
    return "request-races-resume" if any(_in_last_pause(r, "start wave") for r in idle) else None


def _name_lone_resume(records: list[Record]) -> str | None:
    resumes = [(record, _last(record, "resume", "wake up")) for record in records]
    latest = max(resume.get("step", -1) for _, resume in resumes)
    for record, resume in resumes:
        # Only if no later vote has made it a thing of the past.
        if resume.get("pausing") and _votes_since(record, resume) <= 1:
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
        if record.now.place == "idle" and abort.get("paused") is False and abort["step"] == steps:
            return "abort-races-wave"
    return "pause-rpc" if any(record.fact("paused") for record in records) else None


def _kept_through_a_clearing(record: Record) -> bool:
    """Such a request stays stalled through later pauses, until one aborts it."""
    for pause in (event for event in record.events[::-1] if event.get("what") == "pause"):
        if pause.get("mode") == "abort" or (pause.get("mode"), pause.get("clear")) == (
            "keep",
            "True",
        ):
            return bool(pause["mode"] == "keep")
    return False


def _votes_since(record: Record, event: Event) -> int:
    later = record.events[record.events.index(event) :]
    return sum(each.get("what") == "wave ends" for each in later)


def _last(record: Record, *kinds: str) -> Event:
    return next((event for event in record.events[::-1] if event.get("what") in kinds), {})


def _in_last_pause(record: Record, what: str) -> bool:
    """Whether `what` reached the paused rank, which has ended no wave since."""
    event = next((e for e in record.events[::-1] if e.get("what") == what and e.get("paused")), {})
    return bool(event) and event["step"] >= _last(record, "wave ends").get("step", 0)
