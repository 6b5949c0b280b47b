"""Runs a program in a fork of a Python that has imported vLLM's slow parts already.

The fork has not imported the modules that rankstep watches, nor more of rankstep than its hook.
"""

import contextlib
import importlib
import json
import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path


@contextlib.contextmanager
def warm_python(python, environment, folder):
    """Yields a function that takes a program, its arguments and its variables."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, __file__], cwd=folder, env=environment, **pipes) as server:

        def run(*command, **variables):
            print(json.dumps([command, variables], default=str), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            texts = ((folder / name).read_text() for name in ("stdout", "stderr"))
            return subprocess.CompletedProcess(command, status, *texts)

        yield run


def _warm_up():
    from rankstep.boot import WATCHED

    at_start = set(sys.modules)
    os.environ["RANKSTEP"] = "off"
    importlib.import_module("vllm.v1.engine.core_client")
    del os.environ["RANKSTEP"]
    for name in sorted(set(sys.modules) - at_start, reverse=True):
        if name.startswith(("rankstep.", *WATCHED)):
            parent, _, own_name = name.rpartition(".")
            vars(sys.modules[parent]).pop(own_name, None)
            del sys.modules[name]


def _become(command, variables):
    os.environ |= variables
    if other_vllm := variables.get("PYTHONPATH"):
        for package in ("vllm", "vllm.v1"):
            sys.modules[package].__path__ = [str(Path(other_vllm, *package.split(".")))]
    for number, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.argv, status = command, 1
    try:
        runpy.run_path(command[0], run_name="__main__")
        status = 0
    except SystemExit as refusal:
        print(refusal, file=sys.stderr)
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _warm_up()
    for line in sys.stdin:
        if not (child := os.fork()):
            _become(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)
