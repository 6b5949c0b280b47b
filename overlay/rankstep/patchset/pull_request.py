"""The text of a pull request, under the headings of its project's template."""

from __future__ import annotations

import json

from rankstep.patchset.notes import read_measured, read_notes
from rankstep.patchset.project import Project, load_project
from rankstep.patchset.series import ROOT, Patch, Series

_TREES = {
    "stock": "Without the change",
    "before": "With only the pull requests that it builds on",
    "patched": "With the change",
}


def describe(series: Series, patch: Patch) -> str:
    project, notes = load_project(series.project), read_notes(series, patch)
    why, _, what = patch.description.partition("\n\n")
    why += f"\n\nSee {patch.headers['Bug']}." if "Bug" in patch.headers else ""
    what = what or patch.subject.rpartition("] ")[2] + "."
    required = [p.name for p in series.patches if p.name in patch.listed("Requires")]
    what += "".join(f"\n\nBuilds on `rankstep/{name}`." for name in required)
    tests = [_test_result(series, patch, project, test) for test in patch.tests]
    body = project.template.format(
        why=why,
        what=what,
        result="\n\n".join([*tests, _stress_result(series, patch, project)]),
        related=notes.get("Related work", "No search was made for this release."),
        limits=notes.get("Limits", "None are listed for this release."),
    )
    return f"{patch.subject}\n\n{body}"


def _test_result(series: Series, patch: Patch, project: Project, test: str) -> str:
    # The line that the patch adds to the project's CI, if it does.
    lines = (line for hunk in patch.hunks for line in hunk.after.splitlines())
    command = next((line.lstrip(" -") for line in lines if line.endswith(f" {test}")), "")
    parts = [project.about_test, f"```bash\n{command or f'pytest {test}'}\n```"]
    if not (measured := read_measured(series, patch)):
        return "\n\n".join([*parts, "No result of this test is on record."])
    parts.append(project.test_ran_on.format(base=series.base, commit=measured.commit))
    for tree, title in _TREES.items():
        if summary := "\n".join(measured.runs.get(tree, ())):
            parts.append(f"{title}:\n\n```text\n{summary}\n```")
    return "\n\n".join(parts)


def _stress_result(series: Series, patch: Patch, project: Project) -> str:
    measured = json.loads((ROOT / "results.json").read_text()).get(series.name, {})
    hazards = patch.listed("Cures")
    command = f"rankstep stress{project.stress_options} {' '.join(hazards)} --stock"
    rows = (f"| `{h}` | {' | '.join(measured.get(h, ['not measured'] * 2))} |" for h in hazards)
    return (
        f"The rankstep harness forces the same failure without a GPU: `{command}`. "
        f"Measured with the whole series, on {project.measured_on.format(base=series.base)}\n\n"
        "| Scenario | Before | After |\n|---|---|---|\n" + "\n".join(rows)
    )
