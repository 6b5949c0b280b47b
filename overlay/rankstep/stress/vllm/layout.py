"""The shape of a cluster: how its ranks are started and reached."""

from __future__ import annotations

from dataclasses import dataclass

TOPOLOGIES = {
    "python": "AsyncLLM in the caller's process",
    "ray": "AsyncLLM, with the engines as actors of a local Ray",
    "serve": "vllm serve with one API server",
    "api-servers": "vllm serve with two API servers",
    "headless": "vllm serve with rank 0, and a headless one with the other ranks",
    "external": "a vllm serve for each rank (external load balancing)",
    "hybrid": "two vllm serve with half of the ranks each (hybrid load balancing)",
}
IN_PROCESS = ("python", "ray")
# Those in which one call reaches every rank.
INTERNAL = (*IN_PROCESS, "serve", "api-servers", "headless")


@dataclass(frozen=True)
class Layout:
    topology: str = "python"
    dp: int = 2
    tp: int = 1
    pp: int = 1

    def __str__(self) -> str:
        sizes = [f"{name}={size}" for name, size in (("TP", self.tp), ("PP", self.pp)) if size > 1]
        return ", ".join([self.topology, f"DP={self.dp}", *sizes])

    def ranks_by_server(self) -> list[range]:
        size = {"external": 1, "hybrid": self.dp // 2}.get(self.topology, self.dp)
        return [range(first, first + size) for first in range(0, self.dp, size)]
