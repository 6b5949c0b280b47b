"""Mailboxes on the job's own MPI or torch store."""

from __future__ import annotations

import functools
import importlib
import sys
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rankstep.tuning.mailbox import Mailbox, TorchStore

# Above upstream's tags and below MPI's lowest limit. The group's size is added, because a reused
# worker can meet the same peer in another group.
_FIRST_TAG = 30_500


class PairwiseMailbox(ABC):
    """A mailbox that sends each rank a copy. The roll call has done so since rankstep 0.1."""

    any_thread = True

    def __init__(self, rank: int, ranks: range) -> None:
        self._rank, self._others = rank, [other for other in ranks if other != rank]

    @abstractmethod
    def send_to(self, rank: int, data: bytes) -> None: ...

    @abstractmethod
    def receive_from(self, rank: int) -> bytes | None: ...

    def send(self, data: bytes) -> None:
        for rank in self._others:
            self.send_to(rank, data)

    def receive(self) -> Iterator[tuple[int, bytes]]:
        for rank in self._others:
            while (data := self.receive_from(rank)) is not None:
                yield rank, data

    def has_delivered(self, ranks: Collection[int]) -> bool:
        return True


class MpiMailbox(PairwiseMailbox):
    """A mailbox on MPI's point-to-point messages."""

    def __init__(self, communicator: Any, rank: int, ranks: range) -> None:
        super().__init__(rank, ranks)
        self._mpi = sys.modules["mpi4py.MPI"]
        self._communicator = communicator
        self._tag = _FIRST_TAG + len(ranks)
        # With their buffers, which have to outlive them.
        self._sends: dict[int, list[tuple[Any, bytes]]] = defaultdict(list)
        self._receives: dict[int, tuple[Any, bytearray]] = {}
        self.any_thread = bool(self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE)

    def send_to(self, rank: int, data: bytes) -> None:
        self._is_empty(rank)
        self._sends[rank].append((self._communicator.Isend(data, rank, self._tag), data))

    def receive_from(self, rank: int) -> bytes | None:
        # A large message needs its sender's help, so even one that has begun is not waited for.
        if rank not in self._receives:
            status = self._mpi.Status()
            if not (message := self._communicator.Improbe(rank, self._tag, status)):
                return None
            buffer = bytearray(status.Get_count(self._mpi.BYTE))
            self._receives[rank] = message.Irecv(buffer), buffer
        return bytes(self._receives.pop(rank)[1]) if self._receives[rank][0].Test() else None

    def has_delivered(self, ranks: Collection[int]) -> bool:
        return all(map(self._is_empty, ranks))

    def _is_empty(self, rank: int) -> bool:
        sends = self._sends[rank]
        while sends and sends[0][0].Test():
            del sends[0]
        return not sends


class StoreMailbox(PairwiseMailbox):
    """A mailbox in torch's store, with one key for each message."""

    def __init__(self, store: TorchStore, rank: int, ranks: range) -> None:
        super().__init__(rank, ranks)
        self._store, self._prefix = store, f"rankstep/tuning/{len(ranks)}"
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def send_to(self, rank: int, data: bytes) -> None:
        self._store.set(f"{self._prefix}/{self._rank}/{rank}/{self._sent[rank]}", data)
        self._sent[rank] += 1

    def receive_from(self, rank: int) -> bytes | None:
        key = f"{self._prefix}/{rank}/{self._rank}/{self._received[rank]}"
        if not self._store.check([key]):
            return None
        data = bytes(self._store.get(key))
        self._store.delete_key(key)
        self._received[rank] += 1
        return data


def find_transport(dist: object) -> object:
    """The communicator or process group behind upstream's `Distributed`; None if it is unknown."""
    kind: type = type(dist)
    return _transport_getter(kind)()


@functools.cache
def _transport_getter(dist_class: type) -> Callable[[], object]:
    # By name: merely reading `dist.tp_comm` can be a collective.
    kinds = {ancestor.__name__ for ancestor in dist_class.__mro__}
    if "MPIDist" in kinds:
        utilities = importlib.import_module("tensorrt_llm._utils")
        return lambda: utilities.mpi_comm()
    return lambda: sys.modules["torch.distributed"].group.WORLD if "TorchDist" in kinds else None


def open_mailbox(transport: Any, rank: int, ranks: range) -> Mailbox | None:
    """None where the mapping numbers the ranks differently from the transport."""
    if hasattr(transport, "Isend"):
        return MpiMailbox(transport, rank, ranks) if transport.Get_rank() == rank else None
    store = sys.modules["torch.distributed.distributed_c10d"]._get_default_store()
    return StoreMailbox(store, rank, ranks) if transport.rank() == rank else None
