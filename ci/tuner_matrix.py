#!/usr/bin/env python3
"""Run the TensorRT-LLM scenarios on each era of the stand-in, and update the docs' table.

Run it with a Python that has rankstep's `mpi` extra and torch. `--table` runs nothing.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from rankstep.stress.trtllm.scenarios import SCENARIOS
from rankstep.stress.trtllm.standin.eras import ERAS

CHECKOUT = Path(__file__).resolve().parent.parent
RESULTS = CHECKOUT / "ci" / "tuner_results.json"
PAGE = CHECKOUT / "docs" / "trtllm.md"
_START, _END = "<!-- ci/tuner_matrix.py -->\n", "<!-- end -->"
_MARKS = {"holds": "·", "hang": "H", "violation": "V", "named error": "E", "watchdog": "W"}
# For each column: the eras, the arguments, and RANKSTEP_ENABLE.
COLUMNS = {
    **{f"Stock {era}": ((era,), ["--stock"], "") for era in ERAS},
    "#14240": (("may",), ["--control", "pr-14240"], ""),
    "Overlay": (ERAS, [], ""),
    "Deferred": (ERAS, [], "deferred-sync"),
}
# Column -> era -> scenario -> outcome.
Results = dict[str, dict[str, dict[str, str]]]


def run(era: str, arguments: list[str], enable: str, out: Path) -> dict[str, str]:
    stress = [sys.executable, "-m", "rankstep", "stress", "--target", "trtllm", "--era", era]
    command = [*stress, *arguments, "--out", str(out)]
    if subprocess.call(command, env=os.environ | {"RANKSTEP_ENABLE": enable}) not in (0, 1, 3):
        raise SystemExit(f"tuner_matrix: the run in {out} did not finish, and was not recorded")
    results = json.loads((out / "run.json").read_text())["results"]
    return {result["scenario"]: result["outcome"] or result["verdict"] for result in results}


def page_with_table(results: Results) -> str:
    rows = [["Scenario", *COLUMNS], ["---", *[":-:"] * len(COLUMNS)]]
    for name in SCENARIOS:
        cells = [{_MARKS[era[name]] for era in results[column].values()} for column in COLUMNS]
        rows.append([f"`{name}`", *("".join(sorted(cell)) for cell in cells)])
    before, _, rest = PAGE.read_text().partition(_START)
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return before + _START + table + rest[rest.index(_END) :]


def main() -> None:
    if sys.argv[1:] != ["--table"]:
        out = CHECKOUT / "rankstep-runs" / time.strftime("tuner-matrix-%Y%m%d-%H%M%S")
        measured = {
            column: {era: run(era, arguments, enable, out / f"{number}-{era}") for era in eras}
            for number, (column, (eras, arguments, enable)) in enumerate(COLUMNS.items())
        }
        lines = [f"{json.dumps(column)}: {json.dumps(eras)}" for column, eras in measured.items()]
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    PAGE.write_text(page_with_table(json.loads(RESULTS.read_text())))


if __name__ == "__main__":
    main()
