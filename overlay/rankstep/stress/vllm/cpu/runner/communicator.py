"""The two collectives of an MoE's dispatch and combine that vLLM's CPU communicator lacks."""

from __future__ import annotations

from typing import Any

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class UnevenCommunicator(CpuCommunicator):  # type: ignore[misc]
    """Gathers and scatters parts of unequal lengths, each by one all-reduce over gloo."""

    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        if not isinstance(input_, torch.Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        sizes = sizes or [len(input_)] * self.world_size
        whole = input_.new_zeros(sum(sizes), *input_.shape[1:])
        torch.split(whole, sizes)[self.rank_in_group].copy_(input_)
        return self.all_reduce(whole)

    def reduce_scatterv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        sizes = sizes or [len(input_) // self.world_size] * self.world_size
        return self.all_reduce(input_.clone()).split(sizes)[self.rank_in_group]
