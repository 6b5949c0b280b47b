"""The ranks tell each other how a ticketed RPC has ended."""

from __future__ import annotations

import time
from collections.abc import Callable

from rankstep.engines.vllm.fixes.failures.board import LONGEST_TEXT
from rankstep.engines.vllm.fixes.turns.store import Store

_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.0003, 0.05


class Outcomes:
    """Each call has a log in the store, to which every rank adds its error or none."""

    def __init__(self, store: Store, rank: int, size: int, gives_up: Callable[[], bool]) -> None:
        self._store, self._rank, self._size, self._gives_up = store, rank, size, gives_up

    def tell(self, ticket: str, error: str) -> None:
        """It waits for no one."""
        self._store.post(_key(ticket), self._rank, error[:LONGEST_TEXT])
        self._store.release(_key(ticket), [_key(ticket)], self._size)

    def exchange(self, ticket: str, error: str) -> dict[int, str]:
        """Returns when every rank has ended the call. The first to have done so comes first."""
        errors: dict[int, str] = {}

        def all_have_told() -> bool:
            errors.update((entry[0], entry[1]) for entry in self._store.read(_key(ticket)))
            return len(errors) == self._size

        self._store.post(_key(ticket), self._rank, error[:LONGEST_TEXT])
        self.wait_until(all_have_told)
        self._store.release(_key(ticket), [_key(ticket)], self._size)
        return errors

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """As long as it takes. The lookout tells the callers if that is too long."""
        began = time.monotonic()
        while not (condition() or self._gives_up()):
            waited = time.monotonic() - began
            time.sleep(min(max(waited / 4, _SHORTEST_NAP_SECONDS), _LONGEST_NAP_SECONDS))


def _key(ticket: str) -> str:
    return f"rankstep/outcome/{ticket}"
