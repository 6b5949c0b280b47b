"""One pass over a history, in bounded memory: its spans, its end, and its pause times."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rankstep.errors import UsageError
from rankstep.stress.history import Event, read_events

CALLS = "front end"
_SPANS_KEPT = 12
_BINS_PER_DOUBLING = 8
_TUNER_PLACES = {"start": "warm-up", "tuned": "end of warm-up", "left": "next step"}


@dataclass
class Span:
    """A stretch of time on one lane of a timeline."""

    lane: str
    name: str
    start: float
    # The number of its first event, and of its last if it has ended.
    first: int
    end: float | None = None
    last: int | None = None


class PauseTimes:
    """A histogram of the times that pauses took."""

    def __init__(self) -> None:
        self.bins: Counter[int] = Counter()

    def add(self, milliseconds: float) -> None:
        self.bins[math.floor(math.log2(max(milliseconds, 0.01)) * _BINS_PER_DOUBLING)] += 1

    @staticmethod
    def lower_edge(number: float) -> float:
        return float(2 ** (number / _BINS_PER_DOUBLING))

    def quantile(self, share: float) -> float:
        """To within 5%."""
        wanted = share * self.bins.total()
        for number in sorted(self.bins):
            if (wanted := wanted - self.bins[number]) <= 0:
                return self.lower_edge(number + 0.5)
        return 0.0


class Digest:
    """What a report shows of one history."""

    def __init__(self, path: Path, on_span: Callable[[Span, float], None]) -> None:
        self.pauses = PauseTimes()
        self.lanes: dict[str, deque[Span]] = {CALLS: deque(maxlen=_SPANS_KEPT)}
        self.ending: Event = {}
        self.problem = ""
        self._open: dict[object, Span] = {}
        self._on_span, self._origin, self._now = on_span, None, 0.0
        try:
            for number, event in enumerate(read_events(path)):
                self._feed(number, event)
                if self.ending:
                    break
        except (UsageError, KeyError, TypeError) as error:
            self.problem = f"The history is damaged, and is shown up to there: {error}"
        for span in self._open.values():
            on_span(span, self._now)

    def _feed(self, number: int, event: Event) -> None:
        kind = event["kind"]
        self._origin = event["t"] if self._origin is None else self._origin
        self._now = event["t"] - self._origin
        rank = f"rank {event.get('rank')}"
        if kind == "begin":
            ranks = range(min(event.get("dp") or len(event.get("processes", ())), 64))
            self.lanes |= {f"rank {each}": deque(maxlen=_SPANS_KEPT) for each in ranks}
        elif kind == "call" and event["name"] != "abort":
            self._begin(("call", event["id"]), CALLS, str(event["name"]), number)
        elif kind == "request":
            self._open["request", event["id"]] = Span("requests", "request", self._now, number)
        elif kind in ("return", "cancel", "finish"):
            span = self._end(("request" if kind == "finish" else "call", event["id"]), number)
            if (
                span
                and span.name == "pause_generation"
                and kind == "return"
                and "error" not in event
            ):
                self.pauses.add(1000 * (self._now - span.start))
        elif kind in ("enter", "op", *_TUNER_PLACES):
            self._end(rank, number)
            name = event.get("place") or _TUNER_PLACES.get(kind) or f"op {event['op']}"
            self._begin(rank, rank, str(name), number)
        elif kind in ("leave", "results", "raised"):
            self._end(rank, number)
        elif kind in ("end", "hang", "died"):
            self.ending = event

    def _begin(self, key: object, lane: str, name: str, number: int) -> None:
        span = self._open[key] = Span(lane, name, self._now, number)
        self.lanes.setdefault(lane, deque(maxlen=_SPANS_KEPT)).append(span)

    def _end(self, key: object, number: int) -> Span | None:
        if span := self._open.pop(key, None):
            span.end, span.last = self._now, number
            self._on_span(span, self._now)
        return span
