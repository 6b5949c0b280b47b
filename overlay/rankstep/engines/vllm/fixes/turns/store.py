"""The group's TCPStore as a set of logs, which all ranks read in the same order.

Rank 0's process holds the store, and torch waits for its answer without a limit. So the calls run
on a thread of their own, and the engine's loop keeps the time.
"""

from __future__ import annotations

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, TimeoutError
from typing import Any, TypeVar

from rankstep.engines.vllm.upstream import TCPStore

LogEntry = list[Any]
_Job = tuple[Callable[[], object], Future[Any]]
_T = TypeVar("_T")


class Store:
    """One rank's connection. What it asks for is done in order."""

    def __init__(self, tcp_store: TCPStore, timeout: float, on_silence: Callable[[], None]) -> None:
        self._tcp_store, self._timeout, self._on_silence = tcp_store, timeout, on_silence
        self.asking_since: float | None = None
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="rankstep-store", daemon=True).start()

    def choose(self, key: str, proposal: str) -> str:
        """The first proposal of any rank."""
        chosen = self._ask(lambda: self._tcp_store.compare_set(key, "", proposal))
        return bytes(chosen).decode()

    def post(self, key: str, *record: object) -> None:
        self._submit(lambda: self._tcp_store.append(key, f",{json.dumps(record)}"))

    def read(self, key: str) -> list[LogEntry]:
        # A swap that cannot succeed takes one round trip, where `get` takes two and may block.
        log = self._ask(lambda: self._tcp_store.compare_set(key, ",", ","))
        records: list[LogEntry] = json.loads(b"[%b]" % bytes(log)[1:])
        return records

    def release(self, name: str, keys: Iterable[str], users: int) -> None:
        """Say that this rank is done with these keys. The last to do so deletes them."""

        def count_and_delete() -> None:
            if self._tcp_store.add(f"{name}/released", 1) == users:
                for key in (*keys, f"{name}/released"):
                    self._tcp_store.delete_key(key)

        self._submit(count_and_delete)

    def _ask(self, job: Callable[[], bytes]) -> bytes:
        answer, self.asking_since = self._submit(job), time.monotonic()
        try:
            with contextlib.suppress(TimeoutError):
                return answer.result(self._timeout)
            self._on_silence()
            # A peer may yet act on what this rank has sent, so it cannot go on without the answer.
            return answer.result()
        finally:
            self.asking_since = None

    def _submit(self, job: Callable[[], _T]) -> Future[_T]:
        answer: Future[_T] = Future()
        self._jobs.put((job, answer))
        return answer

    def _serve(self) -> None:
        while True:
            job, answer = self._jobs.get()
            try:
                answer.set_result(job())
            except Exception as error:
                answer.set_exception(RuntimeError(f"rankstep: rank 0's store is gone: {error}"))
