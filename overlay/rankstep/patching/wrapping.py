"""Puts a fix's wrappers on live classes, all or none."""

from __future__ import annotations

import functools
import inspect
import sys
from types import ModuleType

from rankstep.patching.fix import Fix, Method


class CannotWrap(Exception):
    pass


def apply_fix(fix: Fix, module: ModuleType, *, over_others: bool = False) -> None:
    """Wrap every method of `fix` in `module`. One that is wrapped already stays as it is."""
    replacements = []
    for wrap in fix.wraps:
        owner = getattr(module, wrap.owner, None)
        method = getattr(owner, wrap.method, None)
        if owner is None or not inspect.isfunction(method):
            raise CannotWrap(f"{wrap.owner}.{wrap.method} is missing")
        if _carries(method, fix):
            continue
        # The shape check read the file, so it says nothing about code from anywhere else.
        if not over_others and _origin(inspect.unwrap(method)) != module.__file__:
            raise CannotWrap(f"{wrap.owner}.{wrap.method} was replaced by {_origin(method)}")
        wrapper = functools.wraps(method)(wrap.around(method))
        vars(wrapper)["rankstep_fixes"] = (*getattr(method, "rankstep_fixes", ()), fix.name)
        replacements.append((owner, wrap.method, wrapper))
    for owner, name, wrapper in replacements:
        setattr(owner, name, wrapper)


def find_displacement(fix: Fix, subclass: type | None = None) -> str | None:
    """Say who has put something else where a wrapper of `fix` was."""
    for wrap in fix.wraps:
        method = getattr(subclass or getattr(sys.modules[fix.module], wrap.owner), wrap.method)
        if not _carries(method, fix):
            return f"{wrap.owner}.{wrap.method} was replaced by {_origin(method)}"
    return None


def _carries(method: Method, fix: Fix) -> bool:
    return fix.name in getattr(method, "rankstep_fixes", ())


def _origin(method: Method) -> str:
    return method.__code__.co_filename if inspect.isfunction(method) else repr(method)
