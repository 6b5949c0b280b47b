"""Puts a fix's wrappers on live classes, all or none."""

from __future__ import annotations

import functools
import inspect
import os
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
        if method is None and wrap.optional:
            continue
        if owner is None or not inspect.isfunction(method):
            raise CannotWrap(f"{wrap.owner}.{wrap.method} is missing")
        if _carries(method, fix):
            continue
        # The shape check read the file, so it says nothing about code from anywhere else.
        if not over_others and _origin(inspect.unwrap(method)) != module.__file__:
            raise CannotWrap(f"{wrap.owner}.{wrap.method} was replaced by {_origin(method)}")
        wrapper = functools.wraps(method)(wrap.around(method))
        # Ray pickles an actor's methods. Under its own name a wrapper travels by reference, and
        # the receiving process makes its own decision.
        wrapper.__module__, wrapper.__qualname__ = module.__name__, f"{wrap.owner}.{wrap.method}"
        vars(wrapper)["rankstep_fixes"] = (*getattr(method, "rankstep_fixes", ()), fix.name)
        replacements.append((owner, wrap.method, wrapper))
    for owner, name, wrapper in replacements:
        setattr(owner, name, wrapper)


def find_displacement(fix: Fix, subclass: type | None = None) -> str | None:
    """Say who has put something else where a wrapper of `fix` was."""
    for wrap in fix.wraps:
        # A subclass has a constructor of its own, and has to call its parent's.
        live = subclass if wrap.method != "__init__" else None
        method = getattr(live or getattr(sys.modules[fix.module], wrap.owner), wrap.method, None)
        if method is not None and not _carries(method, fix):
            return f"{wrap.owner}.{wrap.method} was replaced by {_origin(method)}"
    return None


def find_foreign_method(fix: Fix, live_class: type) -> str | None:
    """Say who has replaced or overridden a method of `live_class` that `fix` relies on."""
    package = sys.modules[fix.module.partition(".")[0]].__path__[0] + os.sep
    classes = {ancestor.__name__ for ancestor in live_class.__mro__}
    for function in fix.relies_on:
        owner, _, name = function.partition(":")[2].partition(".")
        if owner in classes and name != "__init__" and hasattr(live_class, name):
            origin = _origin(inspect.unwrap(getattr(live_class, name)))
            if not origin.startswith(package):
                return f"{owner}.{name} was replaced by {origin}"
    return None


def _carries(method: Method, fix: Fix) -> bool:
    return fix.name in getattr(method, "rankstep_fixes", ())


def _origin(method: Method) -> str:
    return method.__code__.co_filename if inspect.isfunction(method) else repr(method)
