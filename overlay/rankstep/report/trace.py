"""A trace for Perfetto, in Chrome's JSON form, written as the histories are read."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from typing import Any, TextIO

from rankstep.report.digest import Span


class Trace:
    """An open trace file."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, ""
        self._processes, self._ids = itertools.count(1), itertools.count()
        file.write('{"displayTimeUnit":"ms","traceEvents":[')

    def process(self, title: str) -> Callable[[Span, float], None]:
        pid, threads = next(self._processes), dict[str, int]()
        self._write(ph="M", name="process_name", pid=pid, args={"name": title})

        def add(span: Span, now: float) -> None:
            name = span.name if span.end is not None else f"{span.name} (never ended)"
            start, end = round(span.start * 1e6), round(now * 1e6)
            # Calls and requests overlap, which only async slices may.
            if not span.lane.startswith("rank"):
                common = {"name": name, "cat": span.lane, "pid": pid, "id": next(self._ids)}
                self._write(ph="b", ts=start, **common)
                self._write(ph="e", ts=end, **common)
                return
            if span.lane not in threads:
                tid = threads[span.lane] = 1000 * pid + len(threads)
                self._write(ph="M", name="thread_name", pid=pid, tid=tid, args={"name": span.lane})
            self._write(
                ph="X", name=name, pid=pid, tid=threads[span.lane], ts=start, dur=end - start
            )

        return add

    def close(self) -> None:
        self._file.write("\n]}\n")

    def _write(self, **event: Any) -> None:
        self._file.write(f"{self._separator}\n{json.dumps(event, separators=(',', ':'))}")
        self._separator = ","
