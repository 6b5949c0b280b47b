"""Writes a `tensorrt_llm` for the ranks to import, so that the overlay meets it as any other."""

from __future__ import annotations

import ast
import operator
from pathlib import Path
from typing import Any

from rankstep.engines.trtllm.contract import TUNER_FILE, WARM_UP_HOMES
from rankstep.stress.trtllm.standin import eras

_TEMPLATES = Path(__file__).parent
_COMPARISONS: dict[type, Any] = {ast.GtE: operator.ge, ast.Eq: operator.eq}
_UTILS = """
from rankstep.stress.tuning.inert import INERT

def mpi_comm():
    from mpi4py import MPI
    return MPI.COMM_WORLD

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return INERT
"""


class _OneEra(ast.NodeTransformer):
    """An edit that keeps only the branches of one era."""

    def __init__(self, era: str) -> None:
        self._era = eras.ERAS.index(era)

    def visit_If(self, node: ast.If) -> Any:
        self.generic_visit(node)
        match node.test:
            case ast.Compare(ast.Name("ERA"), [comparison], [ast.Name(name)]):
                holds = _COMPARISONS[type(comparison)](self._era, getattr(eras, name))
                return node.body if holds else node.orelse
        return node


def home_of(era: str) -> tuple[str, str]:
    """The module and class that hold the warm-up."""
    owner = "DecoderWarmup" if eras.ERAS.index(era) >= eras.AUTUMN else "PyTorchModelEngine"
    return WARM_UP_HOMES[owner], owner


def warm_up_text(era: str) -> str:
    return _render("warmup.py", era).replace("WarmUpHome", home_of(era)[1])


def write_package(parent: Path, era: str, real_autotuner: Path | None = None) -> Path:
    package = parent / "tensorrt_llm"
    home = parent / (home_of(era)[0].replace(".", "/") + ".py")
    home.parent.mkdir(parents=True)
    for folder in home.parents[: len(home.relative_to(parent).parts) - 1]:
        (folder / "__init__.py").touch()
    home.write_text(warm_up_text(era))
    (package / "__init__.py").write_text(f"__version__ = 'stand-in ({era})'\n")
    (package / "_utils.py").write_text(_UTILS)
    if real_autotuner:
        (package / TUNER_FILE).symlink_to(real_autotuner)
    else:
        (package / TUNER_FILE).write_text(_render("autotuner.py", era))
    return package


def _render(template: str, era: str) -> str:
    return ast.unparse(_OneEra(era).visit(ast.parse((_TEMPLATES / template).read_bytes()))) + "\n"
