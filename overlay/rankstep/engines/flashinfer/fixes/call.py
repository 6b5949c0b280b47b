"""One call of `choose_one` or `rank_tactics`, followed from profile to profile."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Protocol

from rankstep.engines.flashinfer.contract import TUNER_MODULE
from rankstep.engines.flashinfer.fixes.picks import FALLBACK, Pick, Picks, digest
from rankstep.engines.flashinfer.upstream import CacheKey, Found, OpRunner


class Timer(Protocol):
    """How one runner's tactics get their times, for one profile."""

    def time(self, tactic: int, measure: Callable[[], float]) -> float: ...

    def close(self) -> None: ...


def name_tactic(tactic: object) -> int:
    """The same for a tactic in memory and for one from a cache file."""
    return digest(sys.modules[TUNER_MODULE]._tactic_to_json_hashable(tactic))


class Call:
    """Upstream looks up each profile and, if it misses, times the tactics of each runner."""

    def __init__(self, picks: Picks, op: str, runners: list[OpRunner]) -> None:
        self.op, self.runners = op, runners
        # The tactics that are about to be timed, by the runner's `id`.
        self.offered: dict[int, list[object]] = {}
        # By the runner's index.
        self.timers: dict[int, Timer] = {}
        self.profile, self.profiles = -1, 0
        self.falls_back = False
        self._picks = picks
        self._names: list[int] = []
        self._attempt: Hashable = None
        self._search: Callable[[], Found] | None = None
        self._missed = False

    @property
    def place(self) -> Hashable:
        return self.op, self.profile

    @property
    def looked_up(self) -> tuple[Hashable, ...]:
        """The names under which a peer has a pick for this profile, or has given up this call."""
        return (self._names[-1], self._attempt) if self._missed else ()

    def index_of(self, runner: object) -> int | None:
        return next((index for index, own in enumerate(self.runners) if own is runner), None)

    def look_up(self, search: Callable[[], Found], keys: tuple[CacheKey, ...]) -> Found:
        self._leave_profile()
        found = search()
        # After the last profile, upstream looks up the call's own shapes.
        if self.profile + 1 >= self.profiles:
            self._missed = False
            return found
        self.profile, self._search, self._missed = self.profile + 1, search, not found[0]
        self._names.append(self._picks.name(self.op, keys, hit=found[0]))
        if self._missed:
            self._attempt = self._attempt or self._picks.name_attempt(self._names[0])
        self._note(found)
        return found

    def leave(self) -> None:
        self._leave_profile()
        # Upstream gives up a call in which it runs out of memory.
        if self._missed:
            self._picks.by_name[self._attempt] = FALLBACK

    def _leave_profile(self) -> None:
        timers, self.timers = self.timers, {}
        for timer in timers.values():
            timer.close()
        if timers and self._search:
            found = self._search()
            self._missed = not found[0]
            self._note(found)

    def _note(self, found: Found) -> None:
        hit, runner, tactic, _ = found
        if hit:
            self._picks.note(self.place, self._names[-1], Pick(runner, name_tactic(tactic)))
