"""The text of a pull request, under the headings of its project's template."""

from __future__ import annotations

import json

from rankstep.patchset.series import ROOT, Patch, Series

_RAN_ON = {
    "vllm": "vLLM {base}'s own client, coordinator, engines and executor with a CPU worker over "
    "gloo. It has not run on GPUs or NCCL.",
    "trtllm": "a transcription of the functions that it touches at {base}, on MPI ranks on a CPU. "
    "It has not run in a real engine or on GPUs.",
}


def describe(series: Series, patch: Patch) -> str:
    measured = json.loads((ROOT / "results.json").read_text()).get(series.name, {})
    hazards = patch.listed("Cures")
    target = " --target trtllm --source ." * (series.project == "trtllm")
    rows = [
        f"| `{hazard}` | {' | '.join(measured.get(hazard, ['not measured'] * 2))} |"
        for hazard in hazards
    ]
    tests = [file for file in patch.files if file.startswith("tests/")]
    result = [
        *(f"- Regression test: `pytest {test}`" for test in tests),
        f"- Reproduction, without a GPU: `rankstep stress{target} {' '.join(hazards)} --stock`",
        "\nMeasured with the whole series, on " + _RAN_ON[series.project].format(base=series.base),
        "\n| Scenario | Before | After |\n|---|---|---|",
        *rows,
    ]
    why, _, what = patch.description.partition("\n\n")
    why += f"\n\nSee {patch.headers['Bug']}." if "Bug" in patch.headers else ""
    what = what or patch.subject.rpartition("] ")[2] + "."
    what += "".join(f"\n\nBuilds on `rankstep/{name}`." for name in patch.listed("Requires"))
    checklist = "- [x] An AI model wrote this change.\n- [ ] I have reviewed every line of it."
    if series.project == "vllm":
        sections = {"Motivation": why, "Modifications": what, "Result": "\n".join(result)}
        sections["Pull Request Checklist"] = (
            f"{checklist}\n- [ ] I went through the template's list."
        )
    else:
        sections = {"Description": f"{why}\n\n{what}", "Test Coverage": "\n".join(result)}
        sections["PR Checklist"] = checklist
    level = "###" if series.project == "vllm" else "##"
    body = "".join(f"\n{level} {title}\n\n{text}\n" for title, text in sections.items())
    return f"{patch.subject}\n{body}"
