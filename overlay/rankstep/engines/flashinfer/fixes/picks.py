"""The tactics that a rank has settled on, under names that mean the same on every rank."""

from __future__ import annotations

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from rankstep.engines.flashinfer.upstream import CacheKey


class Pick(NamedTuple):
    """The winner for one profile."""

    runner: int
    tactic: int


# What a rank has in the place of a pick after it has given up a call.
FALLBACK = Pick(-1, 0)


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest(), "big")


def _without_rank(key: CacheKey) -> object:
    extras = re.sub(r"\b\d+\b", "", repr(key.extras))
    return key.runner_class_name, key.nearest_profile, extras


class Picks:
    """A cache key may hold the rank, so a name leaves out the numbers among its extras.

    Keys that differ in nothing else are numbered as they come, which does not depend on how often
    a rank looks each of them up.
    """

    def __init__(self) -> None:
        self.by_name: dict[Hashable, Pick] = {}
        self._names: dict[tuple[CacheKey, ...], int] = {}
        self._variants: Counter[int] = Counter()
        self._attempts: Counter[int] = Counter()
        self._by_place: dict[Hashable, dict[int, Pick]] = defaultdict(dict)

    def settled(self) -> dict[Hashable, Pick]:
        return self.by_name

    def name(self, op: str, keys: tuple[CacheKey, ...], *, hit: bool) -> int:
        # A pick that upstream has since dropped must not answer for what replaces it.
        if keys not in self._names or (not hit and self._names[keys] in self.by_name):
            kind = digest((op, list(map(_without_rank, keys))))
            self._variants[kind] += 1
            self._names[keys] = digest((kind, self._variants[kind]))
        return self._names[keys]

    def name_attempt(self, first_name: int) -> Hashable:
        """A call that was given up is tried again, and may then succeed."""
        self._attempts[first_name] += 1
        return first_name, self._attempts[first_name]

    def note(self, place: Hashable, name: int, pick: Pick) -> None:
        self.by_name[name] = self._by_place[place][name] = pick

    def at(self, place: Hashable) -> dict[int, Pick]:
        return dict(self._by_place[place])
