#!/usr/bin/env python3
"""The harness's memory over a long run, and the time that `report` takes on parts of its history.

Run it with a Python that has vLLM.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from rankstep.stress.history import Reader

_RANKSTEP = [sys.executable, "-m", "rankstep"]


def watch_memory(out: Path, cycles: int) -> None:
    command = [*_RANKSTEP, "stress", "hammer", "--cycles", str(cycles), "--out", str(out)]
    history = out / "overlay/hammer/history.jsonl"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and not history.exists():
            time.sleep(0.2)
        with closing(Reader(history)) as reader:
            marks, driver = [cycles // 10, cycles // 2, cycles * 99 // 100], 0
            while job.poll() is None and marks:
                for event in reader.new_events():
                    if event["kind"] == "begin":
                        [driver] = [
                            p["pid"] for p in event["processes"] if p["role"] == "front end"
                        ]
                    elif event["kind"] == "cycle" and event["number"] in marks:
                        marks.remove(event["number"])
                        sizes = [
                            psutil.Process(p).memory_info().rss / 2**20 for p in (job.pid, driver)
                        ]
                        print(
                            event["number"],
                            "cycles: harness {:.1f} MB, front end {:.1f} MB".format(*sizes),
                        )
                time.sleep(0.2)


def time_report(out: Path) -> None:
    whole = out / "overlay/hammer/history.jsonl"
    for share in (0.1, 1.0):
        with tempfile.TemporaryDirectory() as scratch:
            part = Path(scratch, "overlay/hammer/history.jsonl")
            part.parent.mkdir(parents=True)
            shutil.copy(out / "run.json", scratch)
            shutil.copy(whole, part)
            with part.open("r+b") as file:
                size = file.truncate(int(whole.stat().st_size * share))
            before = psutil.Process().cpu_times()
            subprocess.run([*_RANKSTEP, "report", scratch], check=True, stdout=subprocess.DEVNULL)
            seconds = psutil.Process().cpu_times().children_user - before.children_user
            page = Path(scratch, "report.html").stat().st_size
            print(
                f"report on {size / 2**20:.0f} MB: {seconds:.1f} s of CPU, a page of {page} bytes"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new run folder")
    parser.add_argument("--cycles", type=int, default=10_000)
    options = parser.parse_args()
    watch_memory(options.out, options.cycles)
    time_report(options.out)
