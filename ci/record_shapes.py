#!/usr/bin/env python3
"""Fingerprint, in each release of releases.txt, the functions that the fixes rely on.

Read how a changed function differs before you record it: a recorded shape gets patched.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(CHECKOUT / "overlay"), str(CHECKOUT / "scripts")]

from make_env import install  # noqa: E402
from rankstep.fixes import FIXES  # noqa: E402
from rankstep.fixes.vllm.eras import KNOWN_SHAPES  # noqa: E402
from rankstep.patching.fix import Need  # noqa: E402
from rankstep.patching.shapes import Source  # noqa: E402


def functions_to_record(source: Source) -> set[str]:
    wanted = [fix for fix in FIXES if fix.judge(source).need in (Need.NEEDED, Need.UNKNOWN)]
    return {function for fix in wanted for function in fix.relies_on}


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = (CHECKOUT / "ci" / "releases.txt").read_text(encoding="utf-8-sig").splitlines()
    shapes: dict[str, dict[str, str]] = {}
    for release in filter(None, (line.partition("#")[0].strip() for line in lines)):
        with tempfile.TemporaryDirectory() as folder:
            install(Path(sys.executable), "--no-deps", "--target", folder, f"vllm=={release}")
            source = Source(Path(folder) / "vllm")
            for function in sorted(functions_to_record(source)):
                fingerprint = source.fingerprint(function)
                if fingerprint is None:
                    print(f"vLLM {release} has no {function}; nothing recorded", file=sys.stderr)
                    return 1
                known = shapes.setdefault(function, {})
                if known and fingerprint not in known:
                    print(f"{release} changes {function}")
                known[fingerprint] = f"{known.get(fingerprint, '')} {release}".strip()
    KNOWN_SHAPES.write_text(json.dumps(shapes, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
