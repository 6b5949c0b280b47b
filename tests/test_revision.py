"""The protocol's code may not change unless someone has decided about its revision."""

import ast
import shutil

from rankstep.engines.vllm.fixes.revision import FINGERPRINT, REVISION
from rankstep.patching.shapes import fingerprint_of
from support import CHECKOUT

PROTOCOL = CHECKOUT / "overlay/rankstep/engines/vllm/fixes"


def fingerprint(folder):
    files = [path for path in sorted(folder.rglob("*.py")) if path.name != "revision.py"]
    return fingerprint_of([ast.parse(path.read_text()) for path in files])


def test_revision_has_been_decided_for_this_code():
    now = fingerprint(PROTOCOL)
    assert now == FINGERPRINT, (
        f"The protocol's code has changed. In {PROTOCOL / 'revision.py'}, write\n"
        f'    REVISION, FINGERPRINT = {REVISION + 1}, "{now}"\n'
        f"Keep {REVISION} only if it was never released, or old and new code can share a group."
    )


def test_only_a_change_of_logic_counts(tmp_path):
    shutil.copytree(PROTOCOL, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "agree.py"
    file.write_text(f'"""Other words."""\n# A comment.\n{file.read_text()}')
    assert fingerprint(tmp_path) == fingerprint(PROTOCOL)
    file.write_text(file.read_text().replace("rankstep/fixes/", "rankstep/offers/"))
    assert fingerprint(tmp_path) != fingerprint(PROTOCOL)
