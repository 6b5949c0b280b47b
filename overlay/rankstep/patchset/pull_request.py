"""The text of a pull request, under the headings of its project's template."""

from __future__ import annotations

import json

from rankstep.patchset.project import load_project
from rankstep.patchset.series import ROOT, Patch, Series


def describe(series: Series, patch: Patch) -> str:
    measured = json.loads((ROOT / "results.json").read_text()).get(series.name, {})
    hazards = patch.listed("Cures")
    project = load_project(series.project)
    target = project.stress_options
    rows = [
        f"| `{hazard}` | {' | '.join(measured.get(hazard, ['not measured'] * 2))} |"
        for hazard in hazards
    ]
    tests = [file for file in patch.files if file.startswith("tests/")]
    result = [
        *(f"- Regression test: `pytest {test}`" for test in tests),
        f"- Reproduction, without a GPU: `rankstep stress{target} {' '.join(hazards)} --stock`",
        "\nMeasured with the whole series, on " + project.measured_on.format(base=series.base),
        "\n| Scenario | Before | After |\n|---|---|---|",
        *rows,
    ]
    why, _, what = patch.description.partition("\n\n")
    why += f"\n\nSee {patch.headers['Bug']}." if "Bug" in patch.headers else ""
    what = what or patch.subject.rpartition("] ")[2] + "."
    what += "".join(f"\n\nBuilds on `rankstep/{name}`." for name in patch.listed("Requires"))
    checklist = "- [x] An AI model wrote this change.\n- [ ] I have reviewed every line of it."
    parts = {"why": why, "what": what, "result": "\n".join(result), "checklist": checklist}
    return f"{patch.subject}\n\n{project.template.format(**parts)}"
