"""Puts a fix's wrappers on live classes, all or none."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from rankstep.patching.fix import Fix, Method


class CannotWrap(Exception):
    """A method that is missing, or is not the one whose source was checked."""


def apply_fix(fix: Fix, module: ModuleType, *, over_others: bool = False) -> None:
    """Wrap every method of `fix` in `module`. One that is wrapped already stays as it is."""
    replacements = []
    for wrap in fix.wraps:
        owner: Any = getattr(module, wrap.owner, None) if wrap.owner else module
        method = getattr(owner, wrap.method, None)
        if method is None and wrap.optional:
            continue
        if owner is None or not inspect.isfunction(method):
            raise CannotWrap(f"{wrap.name} is missing")
        if _carries(method, fix):
            continue
        # The shape check read the file, so it says nothing about code from anywhere else.
        if not over_others and (origin := origin_of(inspect.unwrap(method))) != module.__file__:
            raise CannotWrap(f"{wrap.name} was replaced by {origin}")
        inner = method if wrap.method in vars(owner) else inherited(owner, wrap.method)
        wrapper = functools.wraps(method)(wrap.around(inner))
        # Ray pickles an actor's methods. Under its own name a wrapper travels by reference, and
        # the receiving process makes its own decision.
        wrapper.__module__, wrapper.__qualname__ = module.__name__, wrap.name
        vars(wrapper)["rankstep_fixes"] = (*getattr(method, "rankstep_fixes", ()), fix.name)
        replacements.append((owner, wrap.method, wrapper))
    for owner, name, wrapper in replacements:
        setattr(owner, name, wrapper)


def inherited(owner: type, name: str) -> Method:
    """Looks it up at each call, so that another project's later patch of a parent still runs."""

    @functools.wraps(getattr(owner, name))
    def call(self: Any, *args: object, **kwargs: object) -> object:
        parents: Any = super(owner, self)
        return getattr(parents, name)(*args, **kwargs)

    return call


def _carries(method: Method, fix: Fix) -> bool:
    return fix.name in getattr(method, "rankstep_fixes", ())


def origin_of(method: object) -> str:
    return method.__code__.co_filename if inspect.isfunction(method) else repr(method)
