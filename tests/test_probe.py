"""The signal handlers by which the harness questions a cluster's processes."""

import json
import sys

from support import run

SIGNALLED_WHILE_ANSWERING = """
import signal, sys
from pathlib import Path
from rankstep.stress.vllm.cpu import probe

repeats = [signal.SIGWINCH]

def repeat_before_the_rename(event, arguments):
    if event == "os.rename" and repeats:
        signal.raise_signal(repeats.pop())

probe.install(Path(sys.argv[1]))
sys.addaudithook(repeat_before_the_rename)
signal.raise_signal(signal.SIGWINCH)
assert not repeats
"""


def test_process_survives_being_asked_again_while_it_answers(tmp_path):
    process = run(sys.executable, "-c", SIGNALLED_WHILE_ANSWERING, tmp_path)
    assert process.returncode == 0, process.stderr
    [answer] = tmp_path.glob("*.ledger")
    assert json.loads(answer.read_text())["name"] == "MainProcess"
