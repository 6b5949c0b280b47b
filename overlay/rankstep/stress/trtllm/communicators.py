"""The ranks' collectives, under the names of upstream's `Distributed`.

As there, the autotuner and the model share the host's communicator. The device's collectives are
gloo's under every launcher, because a rank that waits for a real device is in no MPI call.
"""

from __future__ import annotations

import pickle
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed

from rankstep.stress.tuning.device import own_group
from rankstep.stress.tuning.grid import Grid, Mapping


class MPIDist:
    """The collectives over MPI."""

    def __init__(self, grid: Grid, mapping: Mapping) -> None:
        from mpi4py import MPI

        self._world = MPI.COMM_WORLD
        self._harness = self._world.Dup()
        self.tp_comm = self._world.Split(mapping.tp_group[0])
        self._stage = self._world.Split(mapping.pp_rank) if grid.cp > 1 else self.tp_comm

    def between_warm_ups(self) -> None:
        self._harness.Barrier()

    def tp_barrier(self) -> None:
        self.tp_comm.Barrier()

    def tp_allgather(self, obj: Any) -> Any:
        return self.tp_comm.allgather(obj)

    def tp_cp_allgather(self, obj: Any, small_payload: bool = False) -> Any:
        return self._stage.allgather(obj)

    def tp_cp_broadcast(self, obj: Any, root: int = 0) -> Any:
        return self._stage.bcast(obj, root)

    def isend_object(self, obj: Any, dest: int, tag: int) -> Any:
        return self._world.isend(obj, dest, tag)

    def recv_object(self, src: int, tag: int) -> Any:
        return self._world.recv(source=src, tag=tag)


class TorchDist:
    """The collectives over torch.distributed, as under Ray."""

    def __init__(self, grid: Grid, mapping: Mapping) -> None:
        self._first = mapping.stage[0]
        self._harness = torch.distributed.new_group()
        self._tp = own_group(grid, mapping, "tp_group")
        self._stage = own_group(grid, mapping, "stage") if grid.cp > 1 else self._tp

    def between_warm_ups(self) -> None:
        torch.distributed.barrier(self._harness)

    def tp_barrier(self) -> None:
        torch.distributed.barrier(self._tp)

    def tp_allgather(self, obj: Any) -> Any:
        return _gather(obj, self._tp)

    def tp_cp_allgather(self, obj: Any, small_payload: bool = False) -> Any:
        return _gather(obj, self._stage)

    def tp_cp_broadcast(self, obj: Any, root: int = 0) -> Any:
        box = [obj]
        torch.distributed.broadcast_object_list(box, self._first + root, self._stage)
        return box[0]

    def isend_object(self, obj: Any, dest: int, tag: int) -> Any:
        data = torch.frombuffer(bytearray(pickle.dumps(obj)), dtype=torch.uint8)
        parts = torch.tensor([len(data)]), data
        sends: list[Any] = [torch.distributed.isend(part, dest, tag=tag) for part in parts]
        return SimpleNamespace(wait=lambda: [send.wait() for send in sends])

    def recv_object(self, src: int, tag: int) -> Any:
        size = torch.tensor([0])
        torch.distributed.recv(size, src, tag=tag)
        data = torch.empty(int(size), dtype=torch.uint8)
        torch.distributed.recv(data, src, tag=tag)
        return pickle.loads(data.numpy().tobytes())


def _gather(obj: Any, group: Any) -> list[Any]:
    gathered = [None] * group.size()
    torch.distributed.all_gather_object(gathered, obj, group)
    return gathered
