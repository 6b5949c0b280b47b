"""Messages to all other ranks. No call here waits for a rank.

A collective would share a communicator with the model's own, could pair with one of those, and
could not say who is missing.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Collection, Iterator
from typing import Protocol


class Mailbox(Protocol):
    """A channel to the other ranks. What one rank sends arrives in order."""

    any_thread: bool

    def send(self, data: bytes) -> None: ...

    def receive(self) -> Iterator[tuple[int, bytes]]:
        """What has arrived, each with its sender."""

    def has_delivered(self, ranks: Collection[int]) -> bool: ...


class TorchStore(Protocol):
    """One of torch's stores."""

    def add(self, key: str, amount: int) -> int: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: str, value: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...
    def get(self, key: str) -> bytes: ...
    def multi_get(self, keys: list[str]) -> list[bytes]: ...
    def set(self, key: str, value: bytes) -> None: ...


class LogMailbox:
    """One numbered log in a store. A rank makes as few calls for 64 peers as for one."""

    any_thread = True

    def __init__(self, store: TorchStore, prefix: str, rank: int, size: int) -> None:
        self._store, self._prefix, self._rank = store, prefix, rank
        # How many messages each rank is known to have read.
        self._read = [0] * size
        self._own: deque[int] = deque()

    def send(self, data: bytes) -> None:
        self._own.append(self._store.add(self._prefix, 1) - 1)
        message = pickle.dumps((self._rank, self._read[self._rank], data))
        self._store.set(self._key(self._own[-1]), message)
        while self._own[0] < min(self._read):
            self._store.delete_key(self._key(self._own.popleft()))

    def receive(self) -> Iterator[tuple[int, bytes]]:
        first = self._read[self._rank]
        if not self._store.check([self._key(first)]):
            return
        keys = list(map(self._key, range(first, self._store.add(self._prefix, 0))))
        # A number is taken before its message is there, and reading would wait for that.
        is_whole = len(keys) == 1 or self._store.check(keys)
        for message in self._store.multi_get(keys if is_whole else keys[:1]):
            sender, read, data = pickle.loads(message)
            self._read[self._rank] += 1
            if sender != self._rank:
                self._read[sender] = read
                yield sender, data

    def has_delivered(self, ranks: Collection[int]) -> bool:
        return True

    def _key(self, number: int) -> str:
        return f"{self._prefix}/{number}"
