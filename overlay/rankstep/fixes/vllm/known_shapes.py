"""The upstream code that fixes have been run against, as `ci/record_shapes.py` recorded it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from rankstep.patching.fix import Finding, Need
from rankstep.patching.shapes import Source

# function -> fingerprint -> releases
KNOWN_SHAPES = Path(__file__).with_name("shapes.json")


def needed_if_known(source: Source, functions: Iterable[str], reason: str) -> Finding:
    known = json.loads(KNOWN_SHAPES.read_text())
    changed = [name for name in functions if source.fingerprint(name) not in known.get(name, ())]
    if changed:
        names = ", ".join(name.partition(":")[2] for name in changed)
        return Finding(Need.UNKNOWN, f"unknown code in {names}")
    return Finding(Need.NEEDED, reason)
