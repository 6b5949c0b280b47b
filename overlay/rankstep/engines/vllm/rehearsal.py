"""Loads vLLM and its plugins in a child process, to learn which fixes an engine would lose.

Files do not show what a plugin replaces, and `doctor` must not import an engine itself.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rankstep.engines.vllm.eras import CLIENT_MODULE, ENGINE_MODULE
from rankstep.engines.vllm.fixes import FIXES
from rankstep.engines.vllm.fixes.coexist import describe_overruling, weigh_rivals, with_dependents
from rankstep.engines.vllm.ledger import LEDGER
from rankstep.engines.vllm.their_plugins import GENERAL, PLATFORM, find_plugins
from rankstep.patching.rivals import imported_class
from rankstep.patching.settings import Mode, read_mode

_SECONDS = 300
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as r; r.act(sys.argv[1])"


@dataclass(frozen=True)
class Rehearsal:
    """What the installed plugins would do to the fixes."""

    names: list[str] = field(default_factory=list)
    # By fix: why an engine would leave it out, and why it might.
    lost: dict[str, str] = field(default_factory=dict)
    in_doubt: dict[str, str] = field(default_factory=dict)
    overruling: str = ""


def rehearse() -> Rehearsal:
    names = sorted({entry.name for group in (GENERAL, PLATFORM) for entry in find_plugins(group)})
    if not names:
        return Rehearsal()
    # Under `strict` the child would exit where it should report.
    variables = os.environ | {"RANKSTEP": "force" if read_mode() is Mode.FORCE else "on"}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-c", _PROGRAM, str(answer), *sys.path]
        try:
            child = subprocess.run(
                command, env=variables, input=b"", capture_output=True, timeout=_SECONDS
            )
        except subprocess.TimeoutExpired:
            cause = f"it took more than {_SECONDS} s"
        else:
            if answer.exists():
                return Rehearsal(**json.loads(answer.read_text()) | {"names": names})
            last_lines = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
            cause = "".join(last_lines) or f"exit status {child.returncode}"
    doubt = f"vLLM and its plugins ({', '.join(names)}) could not be loaded here: {cause}"
    return Rehearsal(names, in_doubt={fix.name: doubt for fix in FIXES})


def act(answer: str) -> None:
    """The child's side. It loads what a job loads, in the same order."""
    for module in (ENGINE_MODULE, CLIENT_MODULE):
        importlib.import_module(module)
    # vLLM only logs a plugin that cannot be imported, and the job's nodes may be able to.
    for entry in (*find_plugins(PLATFORM), *find_plugins(GENERAL)):
        entry.load()
    importlib.import_module("vllm.plugins").load_general_plugins()
    importlib.import_module("vllm.platforms").current_platform.pre_register_and_update()
    Path(answer).write_text(json.dumps(asdict(_examine())))
    # A plugin's threads must not keep the parent waiting.
    os._exit(0)


def _examine() -> Rehearsal:
    engine = sys.modules[ENGINE_MODULE].DPEngineCoreProc
    client = sys.modules[CLIENT_MODULE].DPLBAsyncMPClient
    outcome = weigh_rivals(FIXES, engine, may_overrule=True)
    lost = LEDGER.gaps() | weigh_rivals(FIXES, client).lost | outcome.lost
    in_doubt: dict[str, str] = {}
    # A plugin may choose its subclass only when it sees the job's configuration.
    for subclass in _subclasses(imported_class(ENGINE_MODULE, "DPEngineCoreProc") or engine):
        for name, why in weigh_rivals(FIXES, subclass, may_overrule=True).lost.items():
            in_doubt.setdefault(name, f"if the job runs {subclass.__name__}: {why}")
    return Rehearsal(
        lost=with_dependents(lost, list(FIXES)),
        in_doubt={name: why for name, why in in_doubt.items() if name not in lost},
        overruling=describe_overruling(outcome.overruled) if outcome.overruled else "",
    )


def _subclasses(parent: type[object]) -> Iterator[type]:
    for subclass in parent.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
