#!/usr/bin/env python3
"""Write the hazard-by-release table of docs/hazards.md from results.json."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT / "overlay"))

from rankstep.hazards import HAZARDS  # noqa: E402
from releases import last_of_each_minor  # noqa: E402

RESULTS = CHECKOUT / "ci" / "results.json"
PAGE = CHECKOUT / "docs" / "hazards.md"
_GENERATED = re.compile(r"(?<=<!-- ci/hazard_table.py -->\n).*?(?=<!-- end -->)", re.DOTALL)
_MARKS = {"hang": "H", "violation": "V", "holds": "·", "inconclusive": "?"}

# Release -> arm -> scenario -> verdict.
Results = dict[str, dict[str, dict[str, str]]]


def read_results() -> Results:
    results: Results = json.loads(RESULTS.read_text(encoding="utf-8-sig"))
    return results


def page_with_table(results: Results) -> str:
    columns = {release: results.get(release, {}) for release in last_of_each_minor()}
    rows = [["vLLM 0.", *(release[2:].removesuffix(".0") for release in columns)]]
    rows.append(["---", *[":-:"] * len(columns)])
    for hazard in HAZARDS:
        verdicts = (arms.get("stock", {}).get(hazard.id, "") for arms in columns.values())
        rows.append([f"`{hazard.id}`", *(_MARKS.get(verdict, "") for verdict in verdicts)])
    overlay = [list(arms.get("overlay", {}).values()) for arms in columns.values()]
    rows.append(["**Overlay:** run", *(str(len(verdicts)) for verdicts in overlay)])
    rows.append(["**Overlay:** hold", *(str(verdicts.count("holds")) for verdicts in overlay)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return _GENERATED.sub(lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page_with_table(read_results()))
