"""The protocol's code may not change unless someone has decided about its revision."""

import shutil

from pin_revision import PROTOCOL, fingerprint
from rankstep.engines.vllm.fixes.revision import FINGERPRINT


def test_revision_has_been_decided_for_this_code():
    assert fingerprint(PROTOCOL) == FINGERPRINT, "The protocol has changed: run ci/pin_revision.py"


def test_only_a_change_of_logic_counts(tmp_path):
    shutil.copytree(PROTOCOL, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "agree.py"
    file.write_text(f'"""Other words."""\n# A comment.\n{file.read_text()}')
    assert fingerprint(tmp_path) == fingerprint(PROTOCOL)
    file.write_text(file.read_text().replace("rankstep/fixes/", "rankstep/offers/"))
    assert fingerprint(tmp_path) != fingerprint(PROTOCOL)
