"""The `RANKSTEP` variables."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from rankstep import registry
from rankstep.errors import UsageError
from rankstep.hazards import hazards_of
from rankstep.patching.fix import Fix


class Mode(str, Enum):
    """The values of `RANKSTEP`."""

    ON = "on"
    OFF = "off"
    OBSERVE = "observe"
    STRICT = "strict"
    FORCE = "force"

    @property
    def applies_fixes(self) -> bool:
        return self not in (Mode.OFF, Mode.OBSERVE)


DEFAULT_PEER_TIMEOUT = 240.0
DEFAULT_WATCHDOG_SECONDS = 240.0
MAX_PEER_TIMEOUT = 24 * 3600


@dataclass(frozen=True)
class Settings:
    """The variables that decide which fixes apply, parsed."""

    mode: Mode = Mode.ON
    skip: frozenset[str] = frozenset()
    peer_timeout: float = DEFAULT_PEER_TIMEOUT
    enable: frozenset[str] = frozenset()


def read_settings(fixes: Sequence[Fix], environ: Mapping[str, str] = os.environ) -> Settings:
    mode = read_mode(environ)
    # The kill switch has to work even beside a bad RANKSTEP_SKIP.
    if mode is Mode.OFF:
        return Settings(mode)
    read_watchdog_seconds(environ)
    enable = _read_enable(fixes, environ)
    chosen = [fix for fix in fixes if not fix.opt_in or fix.switch in enable]
    return Settings(mode, _read_skip(fixes, chosen, environ), read_peer_timeout(environ), enable)


def read_peer_timeout(environ: Mapping[str, str] = os.environ) -> float:
    return _read_seconds("RANKSTEP_PEER_TIMEOUT", DEFAULT_PEER_TIMEOUT, environ)


def read_watchdog_seconds(environ: Mapping[str, str] = os.environ) -> float:
    return _read_seconds("RANKSTEP_WATCHDOG", DEFAULT_WATCHDOG_SECONDS, environ)


def read_record_folder(environ: Mapping[str, str] = os.environ) -> Path | None:
    return read_path("RANKSTEP_DIR", environ)


def read_path(variable: str, environ: Mapping[str, str] = os.environ) -> Path | None:
    value = _read(variable, environ)[1]
    return Path(os.path.abspath(os.path.expanduser(value))) if value else None


def read_words(variable: str, environ: Mapping[str, str] = os.environ) -> list[str]:
    return _read(variable, environ)[1].lower().replace(",", " ").split()


def _read_seconds(name: str, default: float, environ: Mapping[str, str]) -> float:
    variable, value = _read(name, environ)
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(value or default)) <= MAX_PEER_TIMEOUT:
            return seconds
    raise UsageError(
        f"{variable}={value!r} is not a number of seconds above 0 and up to {MAX_PEER_TIMEOUT}"
    )


def read_mode(environ: Mapping[str, str] = os.environ) -> Mode:
    variable, value = _read("RANKSTEP", environ)
    try:
        return Mode(value.lower() or "on")
    except ValueError:
        modes = ", ".join(mode.value for mode in Mode)
        raise UsageError(f"{variable}={value!r} is not a mode; use one of {modes}") from None


def _read_enable(fixes: Sequence[Fix], environ: Mapping[str, str]) -> frozenset[str]:
    words = read_words("RANKSTEP_ENABLE", environ)
    known = [fix.name for fix in fixes if fix.opt_in and not fix.enabled_with]
    if unknown := [word for word in words if word not in known]:
        variable = _read("RANKSTEP_ENABLE", environ)[0]
        raise UsageError(f"{variable} names {unknown[0]!r}; use any of {', '.join(known)}")
    return frozenset(words)


def _read_skip(
    fixes: Sequence[Fix], chosen: Sequence[Fix], environ: Mapping[str, str]
) -> frozenset[str]:
    variable = _read("RANKSTEP_SKIP", environ)[0]
    words, meanings = read_words("RANKSTEP_SKIP", environ), {f.name: [f.name] for f in fixes}
    # The fixes' own engines come first, and mostly spare it the loading of the others.
    for engine in (*(registry.engine_of(fix.module) for fix in fixes), *registry.ENGINES):
        if not meanings.keys() >= set(words):
            meanings |= {h.id: _with_dependents(h.fixes, chosen) for h in hazards_of(engine)}
    skip: set[str] = set()
    for word in words:
        if word not in meanings:
            raise UsageError(f"{variable} names {word!r}; use any of {', '.join(meanings)}")
        skip.update(meanings[word])
    for fix in chosen:
        if fix.skipped_with_needs and skip.intersection(fix.needs):
            skip.add(fix.name)
        if fix.name not in skip and (lost := sorted(skip.intersection(fix.needs))):
            named = [each for each in chosen if not each.skipped_with_needs]
            rest = [name for name in _with_dependents(skip, named) if name not in skip]
            raise UsageError(
                f"{variable} leaves out {lost[0]}, which {fix.name} needs; "
                f"keep it, or skip {', '.join(rest)} too"
            )
    return frozenset(skip)


def _with_dependents(names: Collection[str], fixes: Sequence[Fix]) -> list[str]:
    found: list[str] = []
    for fix in fixes:
        if fix.name in names or any(need in found for need in fix.needs):
            found.append(fix.name)
    return found


def _read(variable: str, environ: Mapping[str, str]) -> tuple[str, str]:
    # One engine's launcher passes on only the variables that have this prefix.
    for name in (variable, f"TLLM_{variable}"):
        if value := environ.get(name, "").strip():
            return name, value
    return variable, ""
