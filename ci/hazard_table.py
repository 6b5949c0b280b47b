#!/usr/bin/env python3
"""Write the tables of docs/hazards.md from the catalogue and results.json."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT / "overlay"))

from rankstep.engines.vllm.hazards import HAZARDS  # noqa: E402
from rankstep.hazards import Hazard  # noqa: E402
from releases import last_of_each_minor  # noqa: E402

RESULTS = CHECKOUT / "ci" / "results.json"
PAGE = CHECKOUT / "docs" / "hazards.md"
_GENERATED = re.compile(r"(?<=<!-- ci/hazard_table.py -->\n).*?(?=<!-- end -->)", re.DOTALL)
_MARKS = {"hang": "H", "violation": "V", "holds": "·", "inconclusive": "?"}

# Release -> arm -> scenario -> verdict. Beside the arms, "commits" says which commit made each.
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
    catalogue = [["Hazard", "What you see", "Why", "Fixes"], ["---"] * 4, *map(_row, HAZARDS)]
    tables = ("".join(f"| {' | '.join(row)} |\n" for row in table) for table in (catalogue, rows))
    return _GENERATED.sub(lambda _: next(tables), PAGE.read_text())


def _row(hazard: Hazard) -> list[str]:
    symptom, cause = (_sentence(text) for text in (hazard.symptom, hazard.cause))
    links = "".join(f" [#{url.rpartition('/')[2]}]({url})" for url in hazard.upstream)
    return [f"`{hazard.id}`", symptom, cause + links, ", ".join(f"`{f}`" for f in hazard.fixes)]


def _sentence(text: str) -> str:
    text = re.sub(r"\w+_\w+", r"`\g<0>`", text)
    return f"{text[0].upper()}{text[1:]}."


if __name__ == "__main__":
    PAGE.write_text(page_with_table(read_results()))
