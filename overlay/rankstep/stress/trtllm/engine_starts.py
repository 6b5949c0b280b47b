"""`--model`: starts a real engine again and again, cold and on its own cache file."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankstep.errors import UsageError
from rankstep.stress.arms import RECORDS, also_for_ray, arm_variables
from rankstep.stress.display import Display
from rankstep.stress.processes.tree import ProcessTree
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.verdict import Result, Verdict
from rankstep.stress.vllm.cpu.cluster import root_cause

STARTS = ("cold-start", "warm-start")
DEFAULT_STARTS = 5
# Upstream allows the warm-up alone half of this.
START_SECONDS = 3600
_GRACE_SECONDS = 5


def engine_arguments(model: str, tp: int, words: Sequence[str]) -> dict[str, Any]:
    """The layout of NVIDIA/TensorRT-LLM#14240, changed by `name=value` words."""
    arguments = {
        "model": model,
        "tensor_parallel_size": tp,
        "moe_expert_parallel_size": tp,
        "enable_attention_dp": True,
    }
    for word in words:
        name, equals, value = word.partition("=")
        if not (equals and name.isidentifier()):
            raise UsageError(f"after --, give LLM's arguments as name=value, not {word!r}")
        try:
            arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            arguments[name] = value
    return arguments


def start_command(arguments: dict[str, Any], launcher: Sequence[str]) -> list[str]:
    """A launcher such as srun may run it in a container, where this Python is not."""
    python = [*launcher, "python3"] if launcher else [sys.executable]
    return [*python, "-m", "rankstep.stress.trtllm.engine_start", json.dumps(arguments)]


def run_arm(arm: str, folder: RunFolder, display: Display, command: Sequence[str]) -> None:
    options, arm_folder = folder.options, folder.new_arm_folder(arm)
    planned = options.cycles or DEFAULT_STARTS
    outcomes: dict[str, list[tuple[str, str]]] = {kind: [] for kind in STARTS}
    started = time.monotonic()
    try:
        for number in range(1, planned + 1):
            cache = arm_folder / f"{number}.cache.json"
            for kind in STARTS:
                display.running(arm, kind, number - 1, planned)
                log = arm_folder / f"{number}-{kind}.log"
                outcome, detail = _start(command, arm, cache, log, options.timeout or START_SECONDS)
                outcomes[kind].append((outcome, f"start {number} {detail}"))
                if outcome == "failed" and not cache.exists() and number == 1:
                    raise UsageError(f"the engine failed before it had tuned: {detail}")
                # After a cold start that wrote no file, the next would not be warm.
                if not cache.exists():
                    break
    finally:
        for kind, starts in outcomes.items():
            folder.add(_result(kind, arm, starts, folder, time.monotonic() - started))
            display.finished(folder.results[-1])


def _start(
    command: Sequence[str], arm: str, cache: Path, log: Path, seconds: float
) -> tuple[str, str]:
    records = log.with_suffix(f".{RECORDS}")
    variables = arm_variables(arm, records) | {"TLLM_AUTOTUNER_CACHE_PATH": str(cache)}
    environment = {**os.environ, **also_for_ray(variables)}
    # MPI spawns its workers through the mpiexec that pip has put beside this Python.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    engine = ProcessTree([command], None, environment, log)
    try:
        deadline = time.monotonic() + seconds
        while engine.alive():
            if time.monotonic() > deadline:
                return "hung", f"made no token in {seconds:g} s (see {log}, and diagnose {records})"
            time.sleep(0.1)
        if engine.exit_status:
            return "failed", f"ended in {root_cause(engine.output())} (see {log})"
    finally:
        engine.close(_GRACE_SECONDS)
    return "passed", ""


def _result(
    kind: str, arm: str, starts: list[tuple[str, str]], folder: RunFolder, seconds: float
) -> Result:
    counts = Counter(outcome for outcome, _ in starts)
    verdict = Verdict.HANG if counts["hung"] else Verdict.VIOLATION if counts["failed"] else None
    rate = f"{counts['passed']} of {len(starts)} starts passed"
    return Result(
        scenario=kind,
        arm=arm,
        verdict=verdict or (Verdict.HOLDS if starts else Verdict.INCONCLUSIVE),
        findings=[rate, *(detail for outcome, detail in starts if outcome != "passed")],
        cycles=len(starts),
        races={},
        requests=dict(counts),
        tokens_checked=0,
        seconds=round(seconds, 2),
        fixes=[],
        layout=f"model {folder.options.model}",
        tested=folder.tested,
        outcome=rate,
    )
