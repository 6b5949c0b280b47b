#!/usr/bin/env python3
"""Run a release's own DP pause tests, or its series' new ones, on the CPU cluster.

Run it with that release's Python, which needs pytest and pytest-asyncio.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import cpu_plugin  # noqa: F401  (it sets the model's length)
from patched import patched_copy, sdist_files, vllm_series
from rankstep.patching.shapes import Source
from rankstep.patchset.git import git
from rankstep.stress.options import OVERLAY, STOCK, Options
from rankstep.stress.processes.tree import ProcessTree
from rankstep.stress.vllm.cpu.environment import prepare

_OWN = "tests/v1/distributed/test_async_llm_dp.py"
# Left out: the load test, the dense cases, and the one that calls CUDA.
_RUNNABLE = "not test_load and not False and not implies_device_idle"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", choices=["own", "new"])
    parser.add_argument("arm", choices=[STOCK, OVERLAY, "patched"])
    options, release = parser.parse_args(), importlib.metadata.version("vllm")
    [series], installed = [s for s in vllm_series() if s.base == release], Source.installed("vllm")
    assert installed
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name, "work")
        scratch.mkdir()
        variables = prepare(scratch, options.arm, Options((), ()))
        del variables["RANKSTEP_PEER_TIMEOUT"]
        shutil.copytree(sdist_files(release), scratch, dirs_exist_ok=True)
        if options.arm == "patched":
            patched_copy(series, installed.folder, scratch)
        new = [f for patch in series.patches for f in patch.files if f.startswith("tests/")]
        for patch in series.patches:
            git(scratch, "apply", "--include=tests/*", patch.path)
        (scratch / "tests/__init__.py").touch()
        chosen = new if options.tests == "new" else [_OWN, "-k", _RUNNABLE]
        command = [sys.executable, "-m", "pytest", "-p", "cpu_plugin", "-c", os.devnull, *chosen]
        command += [
            "--rootdir=.",
            "--import-mode=importlib",
            "--tb=line",
            "--show-capture=no",
            "-rA",
        ]
        folders = [str(scratch), str(Path(__file__).resolve().parent), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        tests = ProcessTree([command], scratch, variables, scratch / "log")
        try:
            while tests.alive():
                time.sleep(0.2)
            print(tests.log.read_text(errors="replace"))
            return tests.exit_status or 0
        finally:
            tests.close()


if __name__ == "__main__":
    sys.exit(main())
