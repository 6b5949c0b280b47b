"""Where this rank is in its tuning. The watchdog reads it from another thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Progress:
    """The nested places that a rank is in, and whom it waits for."""

    def __init__(self) -> None:
        self.places: list[str] = []
        self.moves = 0
        self.thread = threading.get_ident()
        # The ranks whose message it waits for.
        self.awaited: list[int] = []
        # The tactics of the current lockstep op that raised here: place -> error.
        self.failures: dict[str, str] = {}

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        self.thread = threading.get_ident()
        self.places.append(place)
        self.moves += 1
        try:
            yield
        finally:
            self.places.remove(place)
            self.moves += 1

    def __str__(self) -> str:
        return ", ".join(self.places)
