"""The page's pictures, as inline SVG."""

from __future__ import annotations

import re
from collections import deque
from html import escape
from typing import Any

from rankstep.report.digest import Digest, PauseTimes, Span

_WIDTH, _LEFT, _ROW = 960, 84, 30
_MOST_LANES = 17
_EVENTS_SHOWN = 9
_SHORT = {"pause_generation": "pause", "resume_generation": "resume", "collective_rpc": "rpc"}
_KINDS = {"forward": "work", "dummy": "dummy", "gate": "gate", "update": "update", "rpc": "update"}


def lanes(digest: Digest) -> str:
    """By the order of the events: on a time axis the hang would dwarf the race."""
    shown = {lane: spans for lane, spans in list(digest.lanes.items())[:_MOST_LANES] if spans}
    if not shown:
        return ""
    # Only from where every lane is complete.
    full = [spans[0].first for spans in shown.values() if len(spans) == spans.maxlen]
    marks = sorted({n for spans in shown.values() for s in spans for n in (s.first, s.last) if n})
    marks = [mark for mark in marks if mark >= max(full, default=0)][-22:]
    step = (_WIDTH - _LEFT - 190) / max(len(marks), 1)

    def x_of(number: int | None) -> float:
        return _WIDTH if number is None else _LEFT + step * sum(mark < number for mark in marks)

    rows = []
    for lane, spans in list(digest.lanes.items())[:_MOST_LANES]:
        visible = [s for s in spans if s.last is None or s.last > marks[0]]
        for index, row in enumerate(_without_overlap(visible) or [[]] * bool(shown.get(lane))):
            rows.append((lane * (not index), [(x_of(s.first), x_of(s.last), s) for s in row]))
    parts = []
    for index, (lane, boxes) in enumerate(rows):
        parts.append(_label(lane, index))
        for left, right, span in boxes:
            name = _SHORT.get(span.name, span.name)
            open_ = span.end is None
            time = "never ends" if span.end is None else f"{1000 * (span.end - span.start):.1f} ms"
            kind = "stuck" if open_ else _KINDS.get(name, "call")
            parts.append(_box(left, right, index, kind, f"{name}: {time}" if open_ else name, time))
    return _svg(parts, len(rows) * _ROW, "The last events of each rank")


def recorded_lanes(ranks: list[dict[str, Any]]) -> str:
    """From the ranks' own records, whose clocks need not agree."""
    parts, width = [], (_WIDTH - _LEFT - 250) / _EVENTS_SHOWN
    for index, rank in enumerate(ranks := ranks[:_MOST_LANES]):
        events = [str(event.get("what")) for event in rank["events"][-_EVENTS_SHOWN:]]
        parts.append(_label(f"rank {rank['rank']}", index))
        for place, name in enumerate(events, _EVENTS_SHOWN - len(events)):
            left = _LEFT + place * width
            parts.append(_box(left, left + width, index, _KINDS.get(name, "call"), name, ""))
        where = str(rank["place"])
        kind = "dummy" if where == "idle" else "stuck"
        parts.append(_box(_WIDTH - 250, _WIDTH, index, kind, re.sub("^(a|the) ", "", where), ""))
    return _svg(parts, len(ranks) * _ROW, "The last messages of each rank")


def histogram(arms: dict[str, PauseTimes]) -> str:
    numbers = [number for pauses in arms.values() for number in pauses.bins]
    low, high = min(numbers) - 1, max(numbers) + 2
    width, parts, row = (_WIDTH - _LEFT - 230) / (high - low), [], 56
    for index, (arm, pauses) in enumerate(arms.items()):
        base, tallest = (index + 1) * row - 6, max(pauses.bins.values())
        median, p99 = (f"{float(f'{pauses.quantile(share):.3g}'):g}" for share in (0.5, 0.99))
        parts += [
            f'<text x="0" y="{base - 14}">{escape(arm)}</text>',
            f'<path class="axis" d="M{_LEFT} {base}H{_WIDTH - 230}"/>',
            f'<text x="{_WIDTH - 220}" y="{base - 22}">median {median} ms, p99 {p99} ms</text>',
            f'<text x="{_WIDTH - 220}" y="{base - 6}">of {pauses.bins.total():,}</text>',
        ]
        for number, count in pauses.bins.items():
            height, left = max(2, 44 * count / tallest), _LEFT + (number - low) * width
            parts.append(
                f'<rect class="bar" x="{left:.1f}" y="{base - height:.1f}" height="{height:.1f}" '
                f'width="{max(1, width - 1):.1f}"><title>{count}</title></rect>'
            )
    for number in range(low, high, max(1, (high - low) // 6)):
        place = f'x="{_LEFT + (number - low) * width:.1f}" y="{len(arms) * row + 10}"'
        parts.append(f"<text {place}>{float(f'{PauseTimes.lower_edge(number):.2g}'):g} ms</text>")
    return _svg(parts, len(arms) * row + 16, "How long pauses took")


def _without_overlap(spans: list[Span] | deque[Span]) -> list[list[Span]]:
    rows: list[list[Span]] = []
    for span in spans:
        free = [row for row in rows if row[-1].last is not None and row[-1].last <= span.first]
        if not free:
            rows.append([])
        (free or rows[-1:])[0].append(span)
    return rows


def _label(text: str, row: int) -> str:
    return f'<text x="0" y="{row * _ROW + 18}">{escape(text)}</text>'


def _box(left: float, right: float, row: int, kind: str, text: str, more: str) -> str:
    width = max(2, right - left - 2)
    label = escape(text[: int(width / 6.4)])
    return (
        f'<g class="{kind}"><title>{escape(f"{text} {more}")}</title>'
        f'<rect x="{left:.1f}" y="{row * _ROW + 2}" width="{width:.1f}" height="24" rx="4"/>'
        f'<text x="{left + 4:.1f}" y="{row * _ROW + 18}">{label}</text></g>'
    )


def _svg(parts: list[str], height: int, title: str) -> str:
    attributes = f'viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{title}"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"
