#!/usr/bin/env python3
"""Fingerprint the functions that the fixes rely on, and show how a new release changed them.

Read the differences before you commit them: a recorded shape gets patched.
"""

from __future__ import annotations

import argparse
import difflib
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "overlay"))

import releases
from patched import patched_copy, vllm_series
from rankstep.engines.vllm.eras import KNOWN_SHAPES, shape_of
from rankstep.engines.vllm.fixes import FIXES
from rankstep.patching.fix import Need
from rankstep.patching.shapes import Source
from sources import fetch_all

Shapes = dict[str, dict[str, str]]


def record(sources: dict[str, Source]) -> Shapes:
    shapes: Shapes = {}
    for release, source in sources.items():
        wanted = [fix for fix in FIXES if fix.judge(source).need in (Need.NEEDED, Need.UNKNOWN)]
        for function in {function for fix in wanted for function in fix.relies_on}:
            known, shape = shapes.setdefault(function, {}), shape_of(function, source)
            known[shape] = f"{known.get(shape, '')} {release}".strip()
    return dict(sorted(shapes.items()))


def patched_sources(sources: dict[str, Source], scratch: Path) -> dict[str, Source]:
    return {
        f"{s.base}+patches": Source(patched_copy(s, sources[s.base].folder, scratch / s.base))
        for s in vllm_series()
    }


def describe_changes(shapes: Shapes, release: str, source: Source, before: Source) -> list[str]:
    changed = [function for function, known in shapes.items() if release in known.values()]
    lines = [f"vLLM {release} changes {len(changed)} of the functions that the fixes rely on"]
    for function in changed:
        old, new = (each.code_of(function).splitlines() for each in (before, source))
        lines += ["", function, *list(difflib.unified_diff(old, new, lineterm=""))[2:]]
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?", help="a release to add to releases.txt")
    new = parser.parse_args().release
    if new and not re.fullmatch(r"\d[\w.]*", new):
        parser.error(f"{new!r} is not a release number")
    listed = releases.every_release()
    names = listed if not new or new in listed else [*listed, new]
    try:
        sources = {release: Source(folder) for release, folder in fetch_all(names).items()}
    except subprocess.CalledProcessError:
        parser.exit(2, "record_shapes: a wheel could not be fetched; nothing was changed\n")
    with tempfile.TemporaryDirectory() as scratch:
        shapes = record(sources | patched_sources(sources, Path(scratch)))
    KNOWN_SHAPES.write_text(json.dumps(shapes, indent=2) + "\n")
    if new:
        before = sources[names[max(0, names.index(new) - 1)]]
        print(*describe_changes(shapes, new, sources[new], before), sep="\n")
    if names is not listed:
        releases.LIST.write_text(f"{releases.LIST.read_text().rstrip()}\n{new}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
