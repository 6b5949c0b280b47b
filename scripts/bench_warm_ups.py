#!/usr/bin/env python3
"""Compare stock and the overlay in the autotuner scenarios that stock passes: timings and time.

The words go to `rankstep stress`, such as `--target trtllm late-rank healthy-mix --cycles 10`.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from rankstep.stress.history import read_events
from rankstep.stress.options import OVERLAY, STOCK


def cost_of(history: Path) -> tuple[int, float]:
    """The timings of all ranks, and the seconds of all warm-ups, each until its last rank left."""
    timings, seconds, inside, began = 0, 0.0, 0, 0.0
    for event in read_events(history):
        if event["kind"] == "start":
            began = began if inside else event["t"]
            inside += 1
        elif event["kind"] == "left":
            inside -= 1
            seconds += 0 if inside else event["t"] - began
        elif event["kind"] == "results":
            timings += sum(op["timings"] for op in event["ops"].values())
    return timings, seconds


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        stress = [sys.executable, "-m", "rankstep", "stress", "--compare", *sys.argv[1:]]
        status = subprocess.call([*stress, f"--out={out}"], stdout=sys.stderr)
        if not (out / "run.json").exists():
            return status
        results = json.loads((out / "run.json").read_text())["results"]
        held = {(r["arm"], r["scenario"]): r["cycles"] for r in results if r["verdict"] == "holds"}
        for name in dict.fromkeys(result["scenario"] for result in results):
            if not ((STOCK, name) in held and (OVERLAY, name) in held):
                print(f"{name}: not compared, because an arm did not hold")
                continue
            (timings, seconds), (new_timings, new_seconds) = (
                cost_of(out / arm / name / "history.jsonl") for arm in (STOCK, OVERLAY)
            )
            each = 1000 / held[STOCK, name]
            print(
                f"{name}: {timings} timings on stock, {new_timings} with the overlay;",
                f"{seconds * each:.0f} ms a cycle, and {new_seconds * each:.0f} ms",
                f"({new_seconds / seconds:.2f}x)",
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
