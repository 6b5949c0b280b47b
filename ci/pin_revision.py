#!/usr/bin/env python3
"""Note the fingerprint of the protocol's code in `revision.py`, and raise the revision with it."""

from __future__ import annotations

import argparse
import ast
from pathlib import Path

from rankstep.engines.vllm.fixes import revision
from rankstep.patching.shapes import fingerprint_of

PROTOCOL = Path(__file__).resolve().parent.parent / "overlay/rankstep/engines/vllm/fixes"


def fingerprint(folder: Path) -> str:
    files = [path for path in sorted(folder.rglob("*.py")) if path.name != "revision.py"]
    return fingerprint_of([ast.parse(path.read_text()) for path in files])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep",
        action="store_true",
        help="keep the revision: it was never released, or old and new code can share a group",
    )
    keep, now, file = parser.parse_args().keep, fingerprint(PROTOCOL), PROTOCOL / "revision.py"
    number = revision.REVISION + (now != revision.FINGERPRINT and not keep)
    header = file.read_text().partition("REVISION, FINGERPRINT = ")[0]
    file.write_text(f'{header}REVISION, FINGERPRINT = {number}, "{now}"\n')
    print(f"revision {number}")


if __name__ == "__main__":
    main()
