"""Lets upstream's real `autotuner.py` be imported without the rest of TensorRT-LLM or CUDA."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankstep.stress.tuning.inert import INERT


class _InertModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer that answers with modules that do nothing."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name.partition(".")[0] not in ("tensorrt_llm", "cuda"):
            return None
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = INERT.__getattr__


def supply_absent_modules() -> None:
    sys.meta_path.append(_InertModules())
