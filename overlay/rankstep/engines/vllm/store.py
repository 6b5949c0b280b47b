"""A torch store as a set of logs, which all ranks read in the same order, and the one back-off."""

from __future__ import annotations

import datetime
import json
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rankstep.engines.vllm.upstream import TCPStore

# While a wave runs, a peer may be in a forward that waits for this rank, so such a wait is short.
BRIEF_SECONDS = 0.005
# A call can reach the ranks a step apart. Waiting at every step would slow down a busy peer.
STEPS_WITH_A_WAIT = 3
_SHORTEST_NAP_SECONDS = 0.00001
_CONNECT_TIMEOUT = datetime.timedelta(seconds=5)


def nap_after(waited: float, longest: float = 0.02) -> float:
    """The naps grow, so the number of looks has a limit that no group size changes."""
    return min(max(waited / 4, _SHORTEST_NAP_SECONDS), longest)


def wait_until(done: Callable[[], object], seconds: float | None, longest: float = 0.02) -> bool:
    """Return False if the time runs out first."""
    began = time.monotonic()
    while not done():
        waited = time.monotonic() - began
        if seconds is not None and waited >= seconds:
            return False
        time.sleep(nap_after(waited, longest))
    return True


class Store:
    """One connection. A call to a store whose process is frozen returns when that thaws."""

    def __init__(self, client: TCPStore, prefix: str) -> None:
        self._client, self._prefix = client, prefix

    @classmethod
    def connect(cls, address: tuple[Any, ...], prefix: str) -> Store:
        """The address is a host and a port, or a file."""
        dist = sys.modules["torch.distributed"]
        if len(address) == 1:
            return cls(dist.FileStore(*address), prefix)
        return cls(dist.TCPStore(*address, timeout=_CONNECT_TIMEOUT), prefix)

    def post(self, key: str, *record: object) -> None:
        """Append a record, without waiting for the store."""
        self._call("append", key, f",{json.dumps(record)}")

    def put(self, key: str, *record: object) -> None:
        """Replace the log by this record."""
        self._call("set", key, f",{json.dumps(record)}")

    def begin(self, key: str, *record: object) -> list[Any]:
        """Write the log's first record, unless it has one. Return its first record."""
        return self._parse(self._call("compare_set", key, "", f",{json.dumps(record)}"))[0]

    def read(self, key: str) -> list[list[Any]]:
        # A swap that cannot succeed takes one round trip, where `get` takes two and may block.
        return self._parse(self._call("compare_set", key, ",", ","))

    def add(self, key: str, amount: int) -> int:
        return int(self._call("add", key, amount))

    def count(self, key: str) -> int:
        """What has been added so far. Adding 0 would make a store's file grow."""
        return int(self._call("compare_set", key, "0", "0"))

    def delete(self, key: str) -> None:
        self._call("delete_key", key)

    def _call(self, method: str, key: str, *args: object) -> Any:
        try:
            return getattr(self._client, method)(self._prefix + key, *args)
        except Exception as error:
            raise RuntimeError(f"rankstep: rank 0's store is gone: {error}") from None

    @staticmethod
    def _parse(log: bytes) -> list[list[Any]]:
        return list(json.loads(b"[%b]" % bytes(log)[1:]))


class Row:
    """Numbered keys that every rank passes in the same order. The last rank deletes old ones."""

    _BATCH = 16

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size, self._number = store, name, size, 0

    @property
    def key(self) -> str:
        return f"{self._name}/{self._number}"

    def advance(self) -> None:
        self._number += 1
        # One batch stays, because a rank may still post to a key that it has just passed.
        end = self._number - self._BATCH
        if end > 0 and end % self._BATCH == 0:
            counter = f"{self.key}/passed"
            if self._store.add(counter, 1) == self._size:
                for number in range(end - self._BATCH, end):
                    self._store.delete(f"{self._name}/{number}")
                self._store.delete(counter)
