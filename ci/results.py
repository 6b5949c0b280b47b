"""The stored result of each run of evidence.py, and the hash that says which code made it."""

from __future__ import annotations

import ast
import fcntl
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(CHECKOUT / "overlay"))

from rankstep import registry  # noqa: E402
from rankstep.patching.shapes import fingerprint_of  # noqa: E402

FILE = CHECKOUT / "ci" / "results.json"
PATCHES, DIAGNOSIS = "patches", "diagnosis"
# The files of an engine's folder that do nothing in a job.
_ONLY_FOR_COMMANDS = ("exposure", "hazards", "patches", "upstream")
# A job loads these only for `end-on-hang`, so only the runs that ask `diagnose` depend on them.
_OF_DIAGNOSIS = re.compile(r"rankstep\.(diagnosis\..*|engines\.\w+\.diagnose)")
Result = dict[str, Any]
# For each engine, for `diagnose` and for the patches: the hash of its code.
Hashes = dict[str, str]


def stored() -> dict[str, Result]:
    results: dict[str, Result] = json.loads(FILE.read_text(encoding="utf-8-sig"))
    return results


def store(name: str, result: Result) -> None:
    # Several commands may run side by side.
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        results = sorted((stored() | {name: result}).items())
        # One line for each run, so that a rerun makes a small diff.
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in results]
        draft = FILE.with_suffix(".draft")
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        draft.replace(FILE)


def read_results() -> dict[str, dict[str, dict[str, str]]]:
    """The verdicts of the vLLM matrix, by release, arm and scenario, whichever code made them."""
    releases: dict[str, dict[str, dict[str, str]]] = {}
    for name, result in stored().items():
        family, release, *_ = name.split("/")
        for arm, verdicts in result["verdicts"].items() if family in ("matrix", "stock") else ():
            releases.setdefault(release, {}).setdefault(arm, {}).update(verdicts)
    return releases


def is_current(result: Result, hashes: Hashes) -> bool:
    return all(hashes[part] == value for part, value in result["code"].items())


def current_hashes(checkout: Path = CHECKOUT) -> Hashes:
    """Comments, docstrings, annotations, log lines and layout do not count."""
    parts = {engine: modules_in_engine(engine, checkout / "overlay") for engine in registry.ENGINES}
    rules = [f"rankstep.engines.{engine}.diagnose" for engine in registry.ENGINES]
    parts[DIAGNOSIS] = _with_imports(["rankstep.diagnosis.folder", *rules], checkout / "overlay")
    hashes = {
        part: fingerprint_of([modules[name] for name in sorted(modules)])[:8]
        for part, modules in parts.items()
    }
    patches = [*checkout.glob("patches/*/*/*.patch"), *checkout.glob("patches/*/*/series")]
    text = b"".join(path.read_bytes() for path in sorted(patches))
    return hashes | {PATCHES: hashlib.sha256(text).hexdigest()[:8]}


def modules_in_engine(engine: str, root: Path) -> dict[str, ast.Module]:
    """The engine's folder, the import hook, and all that those import, but for `diagnose`."""
    own = f"rankstep.engines.{engine}"
    outside = {f"{own}.{name}" for name in _ONLY_FOR_COMMANDS}
    # Some are loaded by name, so the imports alone would not find them.
    files = root.joinpath(*own.split(".")).rglob("*.py")
    wanted = [".".join(file.relative_to(root).with_suffix("").parts) for file in files]
    wanted += ["rankstep.boot", "rankstep.plugin", "rankstep.activation"]
    return _with_imports(wanted, root, lambda name: name in outside or _OF_DIAGNOSIS.match(name))


def _with_imports(
    wanted: list[str], root: Path, leaves_out: Callable[[str], object] = lambda name: False
) -> dict[str, ast.Module]:
    found: dict[str, ast.Module] = {}
    while wanted:
        name = wanted.pop()
        path = root.joinpath(*name.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if name not in found and not leaves_out(name) and path.is_file():
            found[name] = module = ast.parse(path.read_bytes())
            module.body = [node for node in module.body if not _is_for_types(node)]
            wanted += _imports([found[name]])
    return found


def _is_for_types(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse
    )


def _imports(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        else:
            yield from _imports(ast.iter_child_nodes(node))
