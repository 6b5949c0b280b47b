"""What lies beside a series for its pull requests: a text on each patch, and its test's results."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from rankstep.patchset.series import ROOT, Patch, Series


@dataclass(frozen=True)
class Measured:
    """How a patch's regression test ended."""

    digest: str
    # Upstream's, to which the patch was applied.
    commit: str
    # Tree -> the lines of pytest's summary.
    runs: dict[str, list[str]]


def read_notes(series: Series, patch: Patch) -> dict[str, str]:
    """The texts under the headings of the patch's section in `pull_requests.md`."""
    file = ROOT / series.name / "pull_requests.md"
    text = file.read_text("utf-8") if file.exists() else ""
    section = text.partition(f"\n## {patch.name}\n")[2].partition("\n## ")[0]
    parts = (part.partition("\n") for part in section.split("\n### ")[1:])
    return {heading: body.strip() for heading, _, body in parts}


def results_file(series: Series) -> Path:
    return ROOT / series.name / "test_results.json"


def digest_of(series: Series, patch: Patch) -> str:
    """Of the patch's test, and of the code that it and its requirements change."""
    hunks = [hunk for each in series.with_requirements(patch) for hunk in each.hunks]
    hunks = [h for h in hunks if h.file in patch.tests or h.file.startswith(f"{series.package}/")]
    text = json.dumps([(hunk.file, hunk.before, hunk.after) for hunk in hunks])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_measured(series: Series, patch: Patch) -> Measured | None:
    """None also if the code has changed since the test ran."""
    file = results_file(series)
    entry = json.loads(file.read_text("utf-8")).get(patch.name) if file.exists() else None
    return Measured(**entry) if entry and entry["digest"] == digest_of(series, patch) else None
