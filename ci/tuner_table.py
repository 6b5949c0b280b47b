"""Runs an autotuner's scenarios, and makes a page's table of their outcomes."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_MARKS = {"holds": "·", "hang": "H", "violation": "V", "named error": "E", "watchdog": "W"}
# Column -> era or release -> scenario -> outcome.
Results = dict[str, dict[str, dict[str, str]]]


def stress(arguments: list[str], variables: dict[str, str], out: Path) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "rankstep", "stress", *arguments, "--out", str(out)]
    if subprocess.call(command, env=os.environ | variables) not in (0, 1, 3):
        raise SystemExit(f"the run in {out} did not finish, and was not recorded")
    return list(json.loads((out / "run.json").read_text())["results"])


def outcomes(results: Iterable[dict[str, Any]]) -> dict[str, str]:
    return {result["scenario"]: result["outcome"] or result["verdict"] for result in results}


def save(results: Results, path: Path) -> None:
    lines = [f"{json.dumps(column)}: {json.dumps(runs)}" for column, runs in results.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def with_table(page: Path, script: str, scenarios: Iterable[str], results: Results) -> str:
    rows = [["Scenario", *results], ["---", *[":-:"] * len(results)]]
    for name in scenarios:
        cells = [{_MARKS[run[name]] for run in runs.values()} for runs in results.values()]
        rows.append([f"`{name}`", *("".join(sorted(cell)) for cell in cells)])
    before, start, rest = page.read_text().partition(f"<!-- {script} -->\n")
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return before + start + table + rest[rest.index("<!-- end -->") :]
