"""What a fix declares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from rankstep.patching.reliance import Reliance
from rankstep.patching.shapes import Source

Method = Callable[..., Any]


class Need(str, Enum):
    """Whether the installed engine needs a fix, or why not."""

    NEEDED = "needed"
    FIXED_UPSTREAM = "fixed-upstream"
    PATCHED = "patched"
    NOT_APPLICABLE = "not-applicable"
    NOT_ENABLED = "not-enabled"
    UNSUPPORTED = "unsupported"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Assessment:
    """A fix's need, with the reason for it."""

    need: Need
    reason: str
    # What the user can do if the need is unknown.
    advice: str = ""


@dataclass(frozen=True)
class Wrap:
    """One wrapped method. `around` takes upstream's and returns the one that stands in for it."""

    # Empty for a function of the module.
    owner: str
    method: str
    around: Callable[[Method], Method]
    # For a method that only some releases have.
    optional: bool = False

    @property
    def name(self) -> str:
        return f"{self.owner}.{self.method}".removeprefix(".")


@dataclass(frozen=True)
class Fix:
    """A set of wrappers with one purpose, and the conditions for applying them."""

    name: str
    summary: str
    module: str
    wraps: tuple[Wrap, ...]
    # What it needs of upstream. `judge` compares each one's shape with the recorded ones.
    relies_on: tuple[Reliance, ...]
    judge: Callable[[Source], Assessment]
    # Fixes that must be in force too, wherever this release needs them.
    needs: tuple[str, ...] = ()
    # Skipping a fix that it needs skips this one too. Stored settings may be older than it is.
    skipped_with_needs: bool = False
    # Where else upstream has kept the code that it wraps.
    other_modules: tuple[str, ...] = ()
    # Applied only if RANKSTEP_ENABLE names it, or the fix that it is `enabled_with`.
    opt_in: bool = False
    enabled_with: str = ""
    # It names a hang that it cannot cure.
    only_reports: bool = False

    @property
    def switch(self) -> str:
        return self.enabled_with or self.name
