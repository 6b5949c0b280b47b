"""Lets upstream's real `autotuner.py` be imported without the rest of TensorRT-LLM or CUDA."""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Inert:
    """Any attribute, call or context of it does nothing, and as a condition it is false."""

    def __getattr__(self, name: str) -> _Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Inert:
        return self

    def __enter__(self) -> _Inert:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __bool__(self) -> bool:
        return False

    def __or__(self, other: object) -> _Inert:
        return self


INERT = _Inert()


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
