"""The `RANKSTEP` variables."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from rankstep.errors import UsageError
from rankstep.hazards import HAZARDS
from rankstep.patching.fix import Fix


class Mode(str, Enum):
    ON = "on"
    OFF = "off"
    OBSERVE = "observe"
    STRICT = "strict"
    FORCE = "force"

    @property
    def applies_fixes(self) -> bool:
        return self not in (Mode.OFF, Mode.OBSERVE)


@dataclass(frozen=True)
class Settings:
    mode: Mode = Mode.ON
    skip: frozenset[str] = frozenset()


def read_settings(fixes: Sequence[Fix], environ: Mapping[str, str] = os.environ) -> Settings:
    mode = read_mode(environ)
    # The kill switch has to work even beside a bad RANKSTEP_SKIP.
    return Settings(mode) if mode is Mode.OFF else Settings(mode, _read_skip(fixes, environ))


def read_mode(environ: Mapping[str, str] = os.environ) -> Mode:
    variable, value = _read("RANKSTEP", environ)
    try:
        return Mode(value.lower() or "on")
    except ValueError:
        modes = ", ".join(mode.value for mode in Mode)
        raise UsageError(f"{variable}={value!r} is not a mode; use one of {modes}") from None


def _read_skip(fixes: Sequence[Fix], environ: Mapping[str, str]) -> frozenset[str]:
    variable, value = _read("RANKSTEP_SKIP", environ)
    meanings = {fix.name: (fix.name,) for fix in fixes} | {h.id: h.fixes for h in HAZARDS}
    skip: set[str] = set()
    for word in value.lower().replace(",", " ").split():
        if word not in meanings:
            raise UsageError(f"{variable} names {word!r}; use any of {', '.join(meanings)}")
        skip.update(meanings[word])
    for fix in fixes:
        if fix.name not in skip and (lost := sorted(skip.intersection(fix.needs))):
            raise UsageError(
                f"{variable} leaves out {lost[0]}, which {fix.name} needs; skip both or neither"
            )
    return frozenset(skip)


def _read(variable: str, environ: Mapping[str, str]) -> tuple[str, str]:
    # TensorRT-LLM forwards only variables with its own prefix to MPI workers.
    for name in (variable, f"TLLM_{variable}"):
        if value := environ.get(name, "").strip():
            return name, value
    return variable, ""
