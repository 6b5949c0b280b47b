#!/usr/bin/env python3
"""Simulate the traffic of pauses in a large group. Run it with a Python that has vLLM.

The store is a real TCPStore, the coordinator is vLLM's, and the agenda, meetings and early votes
are the overlay's. Each rank is a thread with its own connections, and a barrier is its collective.
Every rank announces the wave after each resume, which is the worst case.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, cast

import psutil
import torch.distributed

from rankstep.engines.vllm.group.agenda import Agenda
from rankstep.engines.vllm.group.early_vote import EarlyVote
from rankstep.engines.vllm.group.meeting import Meetings
from rankstep.engines.vllm.store import Store
from rankstep.stress.processes import OFFLINE

_HOST = "127.0.0.1"
_BARRIER_SECONDS = 120
_NAP_SECONDS = 0.02


class CountingStore:
    def __init__(self, port: int, counts: Counter[str]) -> None:
        self._store, self._counts = torch.distributed.TCPStore(_HOST, port), counts  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any) -> Any:
            looks = (name, *args[1:2]) in (("add", 0), ("compare_set", ","))
            self._counts["store looks" if looks else "store writes"] += 1
            return getattr(self._store, name)(*args)

        return call


class SimulatedRank:
    def __init__(self, rank: int, port: int, barrier: threading.Barrier, folder: str) -> None:
        zmq = importlib.import_module("zmq")
        self.counts: Counter[str] = Counter()
        self.dp_rank, self.dp_group = rank, SimpleNamespace(size=lambda: barrier.parties)
        paused = SimpleNamespace(name="PAUSED_ALL")
        self.scheduler = SimpleNamespace(has_unfinished_requests=lambda: False, pause_state=paused)
        self.step_counter, self.engines_running, self._wave, self._barrier = 0, True, 0, barrier
        self._idle_state_callbacks: list[Callable[[object], None]] = []
        store, size = Store(cast(Any, CountingStore(port, self.counts)), ""), barrier.parties
        self._agenda = Agenda(store, rank, size)
        self._meetings, self._checks = (Meetings(store, n, rank, size) for n in ("call", "step"))
        EarlyVote(cast(Any, self), store)
        self._starts = zmq.Context.instance().socket(zmq.XSUB)
        self._reports = zmq.Context.instance().socket(zmq.PUSH)
        self._starts.connect(f"ipc://{folder}/starts")
        self._reports.connect(f"ipc://{folder}/reports")
        self._starts.send(b"\x01")

    def await_coordinator(self) -> None:
        while self._starts.recv_multipart() != [b"READY"]:
            pass

    def run(self, pauses: int) -> None:
        # Or the first ranks' looks would keep the interpreter from starting the others' threads.
        self._barrier.wait()
        for _ in range(pauses):
            self._report(start_wave=self._wave)
            while len(self._starts.recv_multipart()) < 2:
                pass
            self.counts["coordinator messages in"] += 1
            agenda = self._agenda
            agenda.next_call("", 0)
            self._meet(self._checks, "step")
            agenda.open(in_wave=True)
            agenda.next_call(f"pause {self._wave}", 0)
            self._meetings.join("pause")
            self._meetings.move_on()
            agenda.next_call("", 0)
            self.step_counter, goes_on = 1, True
            while goes_on:
                if not self._process_engine_step():
                    self.counts["forwards"] += 1
                    self._barrier.wait()
                goes_on = self._has_global_unfinished_reqs(False)
            while self._idle_state_callbacks:
                self._idle_state_callbacks.pop()(self)
            if self.dp_rank == 0:
                self._report(wave_complete=self._wave)
            self._wave += 1
            agenda.open(in_wave=False)
            agenda.next_call(f"update {self._wave}", 0)
            agenda.post_outcome(agenda.slot, "")
            while len(agenda.read_outcomes(agenda.slot)) < self._barrier.parties:
                time.sleep(_NAP_SECONDS)
            agenda.next_call(f"resume {self._wave}", 0)
            self._meet(self._meetings, "resume")

    def _meet(self, meetings: Meetings, purpose: str) -> None:
        for _ in meetings.attend(
            purpose, "ticket", _BARRIER_SECONDS, [False, [None, {}, [], 0, False]]
        ):
            time.sleep(_NAP_SECONDS)

    def _process_engine_step(self) -> bool:
        return False

    def _has_global_unfinished_reqs(self, _: bool) -> bool:
        self.step_counter += 1
        if not (goes_on := self.step_counter % 32 != 0):
            self._barrier.wait()
        return goes_on

    def _report(self, **news: int) -> None:
        import msgspec
        from vllm.v1.engine import EngineCoreOutputs

        self.counts["coordinator messages out"] += 1
        self._reports.send(msgspec.msgpack.encode(EngineCoreOutputs(self.dp_rank, **news)))


def simulate(size: int, pauses: int, folder: str) -> dict[str, object]:
    import zmq
    from vllm.v1.engine.coordinator import DPCoordinatorProc

    store = torch.distributed.TCPStore(_HOST, 0, is_master=True)  # type: ignore[attr-defined]
    addresses = [f"ipc://{folder}/{name}" for name in ("front", "reports", "starts")]
    coordinate = DPCoordinatorProc.run_coordinator
    threading.Thread(target=coordinate, args=(size, *addresses), daemon=True).start()
    barrier = threading.Barrier(size, timeout=_BARRIER_SECONDS)
    zmq.Context.instance().set(zmq.MAX_SOCKETS, 2 * size + 8)
    ranks = [SimulatedRank(rank, store.port, barrier, folder) for rank in range(size)]
    keys, megabytes = [], []
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(SimulatedRank.await_coordinator, ranks))
        for share in (pauses // 2, pauses - pauses // 2):
            list(pool.map(SimulatedRank.run, ranks, [share] * size))
            keys.append(store.num_keys())
            megabytes.append(round(psutil.Process().memory_info().rss / 2**20, 1))
    figures: dict[str, object] = {"ranks": size, "pauses": pauses}
    for name in sorted({"forwards", *ranks[0].counts}):
        each = [rank.counts[name] / pauses for rank in ranks]
        figures[name] = {
            "median rank": round(statistics.median(each), 1),
            "busiest": round(max(each), 1),
        }
    return figures | {"keys after half, and all": keys, "MB then": megabytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, choices=range(2, 513), metavar="RANKS")
    parser.add_argument(
        "--pauses", type=int, default=100, help="counts are for one pause, update and resume"
    )
    options = parser.parse_args()
    os.environ |= OFFLINE | {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(simulate(options.ranks, max(options.pauses, 2), folder)))
    sys.stdout.flush()
    # The coordinator's thread has no way to end.
    os._exit(0)


if __name__ == "__main__":
    main()
