"""Finds the methods that other projects have put in the place of those which a fix depends on.

A replacement is harmless if it passes each call on to the method that it replaced, and does not
itself touch the state that the fixes manage. Any other is a rival.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from rankstep.patching.fix import Fix
from rankstep.patching.reading import SUPER, callee_of, effects_of
from rankstep.patching.wrapping import inherited, origin_of

_MOST_LAYERS = 50
_AS_IMPORTED: dict[type, dict[str, Any]] = {}


@dataclass(frozen=True)
class Rival:
    """Another project's replacement of a method that a fix depends on."""

    owner: type
    method: str
    # The outermost first. The last is the one at fault.
    layers: tuple[object, ...]

    @property
    def package(self) -> str:
        return package_of(self.layers[-1])

    @property
    def came_first(self) -> bool:
        """If so, rankstep never saw the method that it replaced."""
        return _AS_IMPORTED.get(self.owner, {}).get(self.method) is vars(self.owner)[self.method]

    def __str__(self) -> str:
        culprit = f"{self.package} ({origin_of(self.layers[-1])})"
        return f"{self.owner.__name__}.{self.method} was replaced by {culprit}"

    def bypass(self, when: Callable[[Any], bool]) -> None:
        """Give the instances for which `when` holds the method that the class was imported with."""
        theirs = vars(self.owner)[self.method]
        ours = _AS_IMPORTED.get(self.owner, {}).get(self.method)
        ours = ours or inherited(self.owner, self.method)

        @functools.wraps(theirs)
        def switch(instance: object, *args: object, **kwargs: object) -> object:
            return (ours if when(instance) else theirs).__get__(instance)(*args, **kwargs)

        setattr(self.owner, self.method, switch)


def remember_classes(module: ModuleType) -> None:
    """Call it when the fixes are on, and before any other project has had the module."""
    for each in list(vars(module).values()):
        if isinstance(each, type) and each.__module__ == module.__name__:
            _AS_IMPORTED.setdefault(each, dict(vars(each)))


def imported_class(module: str, name: str) -> type | None:
    """By now the module's name for it may stand for another project's subclass."""
    found = [c for c in _AS_IMPORTED if (c.__module__, c.__name__) == (module, name)]
    return found[-1] if found else None


def package_of(layer: object) -> str:
    # Not `__module__`, which `functools.wraps` overwrites.
    module = getattr(layer, "__globals__", {}).get("__name__") or type(layer).__module__
    return str(module).partition(".")[0]


def find_rivals(fix: Fix, live_class: type, managed: Set[str]) -> list[Rival]:
    """`managed` is the state that only the engine may touch, in the terms of `effects_of`."""
    package = sys.modules[fix.module.partition(".")[0]].__path__[0] + os.sep
    places = dict.fromkeys(_places(fix, live_class))
    found = (_examine(live_class, owner, name, package, managed) for owner, name in places)
    return [rival for rival in found if rival]


def _places(fix: Fix, live_class: type) -> Iterator[tuple[type, str]]:
    classes = live_class.__mro__
    depths = {c.__name__: depth for depth, c in enumerate(classes) if c in _AS_IMPORTED}
    spans = []
    for wrap in fix.wraps:
        if (depth := depths.get(wrap.owner)) is not None:
            # A subclass has a constructor of its own, and has to call its parent's.
            spans.append((classes[depth * (wrap.method == "__init__") : depth + 1], wrap.method))
    for reliance in fix.relies_on:
        owner, _, name = reliance.function.partition(":")[2].partition(".")
        if owner in depths and name != "__init__":
            spans.append((classes, name))
    return ((owner, name) for span, name in spans for owner in span if name in vars(owner))


def _examine(live: type, owner: type, name: str, package: str, managed: Set[str]) -> Rival | None:
    top, own = vars(owner)[name], _AS_IMPORTED.get(owner, {}).get(name)
    if top is own:
        core = inspect.unwrap(own)
        foreign = inspect.isfunction(core) and not origin_of(core).startswith(package)
        return Rival(owner, name, (core,)) if foreign else None
    goals = [own] if own else [SUPER, *_next_in_line(live, owner, name)]
    layers: list[object] = []
    layer = top
    while not any(layer is goal for goal in goals):
        beneath = getattr(layer, "__wrapped__", None)
        dead_end = layer is None or layer is SUPER or len(layers) == _MOST_LAYERS
        if dead_end or (beneath is None and origin_of(layer).startswith(package)):
            return Rival(owner, name, tuple(layers or [top]))
        layers.append(layer)
        if not inspect.isfunction(layer):
            layer = beneath
        elif effects_of(layer, live) & managed:
            layer = None
        else:
            layer = beneath or callee_of(layer, name)
    return None


def _next_in_line(live: type, owner: type, name: str) -> list[object]:
    """What `owner` would inherit, now and as imported."""
    parents = live.__mro__[live.__mro__.index(owner) + 1 :]
    views = (map(vars, parents), (_AS_IMPORTED.get(parent, {}) for parent in parents))
    firsts = (next((space[name] for space in view if name in space), None) for view in views)
    return [getattr(method, "__func__", method) for method in firsts if method]
