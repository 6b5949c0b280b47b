"""What `scripts/make_env.py` shows of the import with which it ends."""

import runpy
import subprocess

import pytest

from support import CHECKOUT

compile_start_up_path = runpy.run_path(CHECKOUT / "scripts/make_env.py")["compile_start_up_path"]


def noisy_python(folder, status):
    python = folder / "python"
    python.write_text(f"#!/bin/sh\necho a log line\necho Traceback >&2\nexit {status}\n")
    python.chmod(0o755)
    return python


def test_import_that_succeeds_is_silent(tmp_path, capfd):
    compile_start_up_path(noisy_python(tmp_path, 0))
    assert capfd.readouterr() == ("", "")


def test_import_that_fails_shows_all_that_it_printed(tmp_path, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        compile_start_up_path(noisy_python(tmp_path, 1))
    assert capfd.readouterr() == ("", "a log line\nTraceback\n")
