"""How many ranks there are, how they are started, and where each one stands."""

from __future__ import annotations

from dataclasses import dataclass

LAUNCHERS = {
    "mpirun": "MPI ranks under mpiexec, with rank 0's work in a thread",
    "mpi-pool": "MPI ranks spawned by mpi4py's MPIPoolExecutor",
    "torch": "torch.distributed over gloo",
    "ray": "torch.distributed over gloo, in the actors of a local Ray",
}
MPI_LAUNCHERS = ("mpirun", "mpi-pool")
MAX_TP = 4


@dataclass(frozen=True)
class Grid:
    """A launcher, and the size of each kind of parallelism."""

    launcher: str = "mpirun"
    tp: int = 2
    pp: int = 1
    cp: int = 1

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.cp

    def __str__(self) -> str:
        more = [f"{name}={n}" for name, n in (("PP", self.pp), ("CP", self.cp)) if n > 1]
        return ", ".join([self.launcher, f"TP={self.tp}", *more])


class Mapping:
    """What the autotuner asks of upstream's `Mapping`. Its CP is Helix."""

    def __init__(self, grid: Grid, rank: int) -> None:
        self.rank, self.tp_size, self.pp_size, self.cp_size = rank, grid.tp, grid.pp, grid.cp
        self._stage_size = grid.tp * grid.cp
        self.pp_rank, self.place = divmod(rank, self._stage_size)
        self.tp_rank, self.cp_rank = divmod(self.place, grid.cp)
        self.stage = list(range(rank - self.place, rank - self.place + self._stage_size))
        self.tp_group = self.stage[self.cp_rank :: grid.cp]

    def has_pp(self) -> bool:
        return self.pp_size > 1

    def has_cp_helix(self) -> bool:
        return self.cp_size > 1

    def is_first_pp_rank(self) -> bool:
        return self.pp_rank == 0

    def is_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def prev_pp_rank(self) -> int:
        return self.rank - self._stage_size

    def next_pp_rank(self) -> int:
        return self.rank + self._stage_size
