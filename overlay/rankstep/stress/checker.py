"""Judges a history, event by event. It remembers only what is still open."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from rankstep.stress import model
from rankstep.stress.history import Event, read_events
from rankstep.stress.verdict import Result, Verdict

MAX_FINDINGS = 20
_FORWARDS = ("forward", "dummy")
_PAUSES = ("pause_generation", "sleep")
_RESUMES = ("resume_generation", "wake_up")


@dataclass
class _Request:
    event: Event
    oldest_weights: int
    met_pause: bool
    may_abort: bool


class Checker:
    def __init__(self) -> None:
        self.begin: Event = {}
        self.cycles = 0
        self.calls: dict[int, Event] = {}
        self.requests: dict[str, _Request] = {}
        self.places: dict[int, str] = {}
        self.ending: Event = {}
        self._violations: list[str] = []
        self._races: Counter[str] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._served: set[int] = set()
        self._tokens_checked = 0
        self._updates_begun = 0
        self._updates_done = 0
        self._paused = False
        self._pause_mode = ""
        self._pause_has_returned = False
        self._repeated_pauses: set[int] = set()
        self._last_time = 0.0

    def feed(self, event: Event) -> None:
        if self.ending:
            return
        self._last_time = event["t"]
        match event["kind"]:
            case "begin":
                self.begin = event
            case "cycle":
                self.cycles += 1
            case "race":
                self._races[event["name"]] += 1
            case "call":
                self._on_call(event)
            case "return":
                self._on_return(event)
            case "request":
                self._on_request(event)
            case "finish":
                self._on_finish(event)
            case "enter":
                self._on_enter(event)
            case "leave":
                self.places.pop(event["rank"], None)
            case "end":
                self._on_end(event)
            case "hang" | "died":
                self.ending = event

    def result(self) -> Result:
        verdict, findings = self._judge()
        return Result(
            scenario=self.begin.get("scenario", ""),
            arm=self.begin.get("arm", ""),
            verdict=verdict,
            findings=findings,
            cycles=self.cycles,
            races={name: self._races[name] for name in self.begin.get("races", ())},
            requests=dict(self._outcomes),
            tokens_checked=self._tokens_checked,
            seconds=round(self._last_time - self.begin.get("t", 0.0), 2),
            fixes=sorted({fix for p in self.begin.get("processes", ()) for fix in p["fixes"]}),
        )

    def _judge(self) -> tuple[Verdict, list[str]]:
        ending = self.ending.get("kind")
        if ending == "hang":
            return Verdict.HANG, [*self.ending["waits"], *self._violations]
        if ending == "died":
            return Verdict.VIOLATION, [f"the group died: {self.ending['error']}", *self._violations]
        if self._violations:
            return Verdict.VIOLATION, list(self._violations)
        if ending is None:
            return Verdict.INCONCLUSIVE, ["the run was stopped before its end"]
        if missed := [name for name in self.begin["races"] if not self._races[name]]:
            return Verdict.INCONCLUSIVE, [f"never reached the race {name}" for name in missed]
        return Verdict.HOLDS, []

    def _violate(self, message: str) -> None:
        if len(self._violations) < MAX_FINDINGS:
            self._violations.append(f"cycle {self.cycles + 1}: {message}")

    def _on_call(self, event: Event) -> None:
        self.calls[event["id"]] = event
        if event["name"] == "collective_rpc":
            self._updates_begun += 1
        elif event["name"] == "abort" and event["request"] in self.requests:
            self.requests[event["request"]].may_abort = True
        elif event["name"] in _RESUMES:
            self._pause_has_returned = False
        elif event["name"] in _PAUSES:
            # After keep, a wait has to run the kept requests.
            if self._pause_has_returned and (self._pause_mode, event["mode"]) != ("keep", "wait"):
                self._repeated_pauses.add(event["id"])
            self._paused, self._pause_mode = True, event["mode"]
            for request in self.requests.values():
                request.met_pause = True
                request.may_abort |= event["mode"] == "abort"

    def _on_return(self, event: Event) -> None:
        name = self.calls.pop(event["id"])["name"]
        self._repeated_pauses.discard(event["id"])
        if "error" in event:
            self._violate(f"{name} failed: {event['error']}")
        elif name == "collective_rpc":
            self._updates_done += 1
        elif name in _PAUSES:
            self._pause_has_returned = True
        elif name == "resume_generation":
            self._paused = any(call["name"] in _PAUSES for call in self.calls.values())

    def _on_request(self, event: Event) -> None:
        aborting = any(call.get("mode") == "abort" for call in self.calls.values())
        self.requests[event["id"]] = _Request(event, self._updates_done, self._paused, aborting)

    def _on_finish(self, event: Event) -> None:
        name, outcome, tokens = f"request {event['id']}", event["outcome"], event["tokens"]
        request = self.requests.pop(event["id"], None)
        if request is None:
            self._violate(f"{name} ended twice, or without having been sent")
            return
        self._outcomes[outcome] += 1
        wanted = request.event["max_tokens"]
        if outcome == "complete" and len(tokens) != wanted:
            self._violate(f"{name} completed with {len(tokens)} of {wanted} tokens")
        elif outcome == "aborted" and not request.may_abort:
            self._violate(f"{name} was aborted, though no call asked for that")
        elif outcome == "rejected" and not request.met_pause:
            self._violate(f"{name} was rejected, though the group was not paused")
        elif outcome not in ("complete", "aborted", "rejected"):
            self._violate(f"{name} failed: {event.get('error', outcome)}")
        elif outcome == "complete" and request.event.get("closing"):
            self._served.add(request.event["rank"])
        self._check_tokens(name, request, tokens)

    def _check_tokens(self, name: str, request: _Request, tokens: list[int]) -> None:
        """Each token must come from one set of weights, no older than its predecessor's."""
        context = model.prompt(request.event["topic"], request.event["prompt_length"])
        version = request.oldest_weights
        for position, token in enumerate(tokens):
            while model.next_token(context, [version] * self.begin["dp"]) != token:
                version += 1
                if version > self._updates_begun:
                    self._violate(
                        f"{name}: token {position} is from mixed or stale weights, "
                        "or a token before it was lost"
                    )
                    return
            context.append(token)
            self._tokens_checked += 1

    def _on_enter(self, event: Event) -> None:
        rank, place = event["rank"], event["place"]
        if place in _FORWARDS and self._repeated_pauses:
            self._repeated_pauses.clear()
            self._violate(f"rank {rank} ran a forward in a group that was already paused")
        for other, other_place in self.places.items():
            if place == "update" and other_place in _FORWARDS:
                self._violate(f"a forward on rank {other} overlaps the update on rank {rank}")
            elif place in _FORWARDS and other_place == "update":
                self._violate(f"a forward on rank {rank} overlaps the update on rank {other}")
        self.places[rank] = place

    def _on_end(self, event: Event) -> None:
        self.ending = event
        for call in self.calls.values():
            self._violate(f"{call['name']} never returned")
        for request_id in self.requests:
            self._violate(f"request {request_id} never ended")
        for rank in sorted(set(range(self.begin["dp"])) - self._served):
            self._violate(f"rank {rank} did not serve a request at the end")


def check_history(path: Path) -> Result:
    checker = Checker()
    for event in read_events(path):
        checker.feed(event)
    return checker.result()
