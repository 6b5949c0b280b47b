#!/usr/bin/env python3
"""Fingerprint, in each release of releases.txt, the functions that the wave fixes rely on.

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
from rankstep.fixes.vllm.waves import KNOWN_SHAPES, RELIED_ON  # noqa: E402
from rankstep.patching.shapes import Source  # noqa: E402


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = (CHECKOUT / "ci" / "releases.txt").read_text(encoding="utf-8-sig").splitlines()
    releases = [words[0] for line in lines if (words := line.partition("#")[0].split())]
    shapes: dict[str, dict[str, str]] = {function: {} for function in RELIED_ON}
    for release in releases:
        with tempfile.TemporaryDirectory() as folder:
            install(Path(sys.executable), "--no-deps", "--target", folder, f"vllm=={release}")
            source = Source(Path(folder) / "vllm")
            for function, known in shapes.items():
                fingerprint = source.fingerprint(function)
                if fingerprint is None:
                    print(f"vLLM {release} has no {function}; nothing recorded", file=sys.stderr)
                    return 1
                if known and fingerprint not in known:
                    print(f"{release} changes {function}")
                known[fingerprint] = f"{known.get(fingerprint, '')} {release}".strip()
    KNOWN_SHAPES.write_text(json.dumps(shapes, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
