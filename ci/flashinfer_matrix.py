#!/usr/bin/env python3
"""Run the FlashInfer scenarios on its released wheels, and update the docs' table.

Run it with a Python that has rankstep's `stress` extra and vLLM's dependencies. It fails if the
overlay does, or if `diagnose` misnames a hazard on stock. `--table` runs nothing.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from rankstep.engines.flashinfer.hazards import HAZARDS
from rankstep.stress.flashinfer.scenarios import SCENARIOS
from tuner_table import Results, outcomes, save, stress, with_table

CHECKOUT = Path(__file__).resolve().parent.parent
RESULTS = CHECKOUT / "ci" / "flashinfer_results.json"
PAGE = CHECKOUT / "docs" / "flashinfer.md"
# Each that a vLLM from 0.27 requires, and the newest.
ERAS = {
    "to 0.7.0": ("0.6.16.post3", "0.6.18", "0.6.18.post1", "0.7.0.post1"),
    "0.7.2": ("0.7.2.post1",),
    "from 0.7.3": ("0.7.3", "0.7.6.post1", "0.7.8"),
}


def page_with_table(results: Results) -> str:
    return with_table(PAGE, "ci/flashinfer_matrix.py", SCENARIOS, results)


def measure(out: Path) -> tuple[Results, list[str]]:
    """The outcomes, and what is wrong with them."""
    measured: Results = defaultdict(dict)
    faults, hazards = [], [hazard.id for hazard in HAZARDS]
    for era, release in ((name, each) for name, releases in ERAS.items() for each in releases):
        make = [sys.executable, str(CHECKOUT / "scripts/make_env.py"), "--flashinfer", release]
        path = [subprocess.check_output(make, text=True).strip(), os.environ.get("PYTHONPATH", "")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, path))}
        arguments = ["--target", "flashinfer", "--compare", "--record"]
        results = stress(arguments, variables, out / release)
        for arm, column in (("stock", f"Stock {era}"), ("overlay", "Overlay")):
            measured[column][release] = outcomes(r for r in results if r["arm"] == arm)
        for result in results:
            is_hazard = result["scenario"] in hazards and result["verdict"] == "hang"
            if result["arm"] == "overlay" and result["verdict"] != "holds":
                faults.append(f"{release}: the overlay fails {result['scenario']}")
            elif is_hazard and result["diagnosed"] != result["scenario"]:
                faults.append(f"{release}: {result['scenario']} was named {result['diagnosed']}")
    measured["Overlay"] = measured.pop("Overlay")
    return measured, faults


def main() -> None:
    faults: list[str] = []
    if sys.argv[1:] != ["--table"]:
        out = CHECKOUT / "rankstep-runs" / time.strftime("flashinfer-matrix-%Y%m%d-%H%M%S")
        measured, faults = measure(out)
        save(measured, RESULTS)
    PAGE.write_text(page_with_table(json.loads(RESULTS.read_text())))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
