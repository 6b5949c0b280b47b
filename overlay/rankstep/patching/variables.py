"""Finds mistakes in the environment that would otherwise go unnoticed."""

from __future__ import annotations

import difflib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rankstep.registry import ENGINES

# By what a user may take each to be called after the prefix.
_VARIABLES = {"MODE": "RANKSTEP"} | {
    word: f"RANKSTEP_{word}"
    for word in "DIR ENABLE LOCKSTEP_RUNNERS OVERRULE PEER_TIMEOUT QUALIFIED SKIP WATCHDOG".split()  # noqa: SIM905
}
_ENGINE_PREFIX = re.compile(f"^({'|'.join(ENGINES)})_".upper())
# An engine sets it for its workers.
GROUP_VARIABLE = "RANKSTEP_GROUP_OF_ENGINE"
_INTERNAL = ("RANKSTEP_STRESS_", "RANKSTEP_ENVS", GROUP_VARIABLE)


def find_strays(environ: Mapping[str, str] = os.environ) -> list[str]:
    """A sentence for each variable that seems meant for rankstep, and that it does not read."""
    strays = []
    for variable in sorted(environ):
        name = variable.removeprefix("TLLM_")
        if name in _VARIABLES.values() or name.startswith(_INTERNAL):
            continue
        spelling = _ENGINE_PREFIX.sub("", name.upper()).replace("RANK_STEP", "RANKSTEP")
        prefix, _, rest = spelling.partition("_")
        if difflib.get_close_matches(prefix, ["RANKSTEP"], cutoff=0.85):
            near = difflib.get_close_matches(rest or "MODE", _VARIABLES, n=1)
            hint = f"the variables are {', '.join(_VARIABLES.values())}"
            hint = f"did you mean {_VARIABLES[near[0]]}?" if near else hint
            strays.append(f"{variable} is set, and has no effect; {hint}")
    return strays


def why_unwritable(folder: Path) -> str | None:
    """It leaves nothing behind, not even the folder."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        # Tried, because `os.access` says yes to root whatever the file system will do.
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        return str(error.strerror)
    return None
