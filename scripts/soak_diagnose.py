#!/usr/bin/env python3
"""Watch a healthy job with `rankstep diagnose`, which must never call it hung.

Its updates are slow, and now and then a rank is stopped. Run it with a Python that has vLLM.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from rankstep.diagnosis.folder import RecordFolder

STOP_SECONDS = 5


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new run folder")
    parser.add_argument("--seconds", type=int, default=1800)
    parser.add_argument("--update-seconds", type=int, default=20)
    parser.add_argument("--stop-every", type=int, default=40, help="seconds, on average")
    options = parser.parse_args()
    stress = [sys.executable, "-m", "rankstep", "stress", "--cpu-workers", "--out", options.out]
    stress += ["hammer", "--rpc", f"meet_peers_slowly {options.update_seconds}"]
    history, rng = options.out / "overlay/hammer/history.jsonl", random.Random(0)
    states: Counter[str] = Counter()
    with subprocess.Popen([*stress, "--duration", str(options.seconds)]) as job:
        while job.poll() is None and not history.exists():
            time.sleep(0.1)
        folder, stopped, go_on_at = RecordFolder(options.out / "overlay/records"), 0, 0.0
        stop_at = time.monotonic() + 1
        while job.poll() is None:
            [verdict] = folder.diagnose().verdicts
            # The harness ends the job by force, which is a death and no false alarm.
            if json.loads((options.out / "run.json").read_text())["results"]:
                break
            states[verdict.finding.state.value] += 1
            if verdict.finding.state.is_hang:
                print(f"false alarm: {verdict.line}")
            if stopped and time.monotonic() >= go_on_at:
                os.kill(stopped, signal.SIGCONT)
                stopped = 0
            elif not stopped and time.monotonic() >= stop_at:
                stopped = rng.choice(verdict.records).pid
                os.kill(stopped, signal.SIGSTOP)
                states["(stops)"] += 1
                go_on_at = time.monotonic() + STOP_SECONDS - 0.2
                stop_at = go_on_at + rng.uniform(0, 2 * options.stop_every)
    print(json.dumps(states))
    return job.returncode or any(states[state] for state in ("dead", "spinning", "deadlocked"))


if __name__ == "__main__":
    sys.exit(main())
