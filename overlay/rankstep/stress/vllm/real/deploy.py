"""The `vllm serve` commands of a launch, and the agents that run them on the nodes."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankstep.stress.arms import RECORDS, also_for_ray, arm_variables
from rankstep.stress.options import Options
from rankstep.stress.processes.line import NODE_VARIABLE, SWITCHBOARD_VARIABLE
from rankstep.stress.processes.node import GRACE_SECONDS
from rankstep.stress.processes.ports import free_ports
from rankstep.stress.processes.tree import ProcessTree
from rankstep.stress.switchboard import Switchboard
from rankstep.stress.vllm.cpu import environment as cpu

_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
_MIDDLEWARE = "rankstep.stress.vllm.real.inside.ScenarioRunner"
# Of the one GPU, for all ranks together.
_MEMORY_SHARE, _CACHE_BYTES = 0.8, 2**31


@dataclass(frozen=True)
class Running:
    """A server that has been started."""

    url: str
    agents: ProcessTree
    switchboard: Switchboard
    scratch: Path


@dataclass(frozen=True)
class Launch:
    """Where and how the servers of a run are started."""

    options: Options
    engine_words: Sequence[str]
    # For each node, the words that run a command there.
    nodes: Sequence[Sequence[str]]
    address: str | None
    on_cpu: bool
    # Whether each node is one rank on this machine's first GPU.
    one_gpu: bool = False

    @contextlib.contextmanager
    def start(self, arm: str, arm_folder: Path, api_servers: int | None) -> Iterator[Running]:
        """Given a number of API servers, each gets the middleware that gates need."""
        scratch = arm_folder / "scratch"
        with contextlib.ExitStack() as stack:
            scratch.mkdir(mode=0o700)
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
            switchboard = Switchboard(self.address, scratch)
            stack.callback(switchboard.hang_up)
            variables = self._variables(scratch, api_servers)
            variables |= {SWITCHBOARD_VARIABLE: " ".join(switchboard.number)}
            variables = also_for_ray(variables | arm_variables(arm, arm_folder / RECORDS))
            port, rpc_port = free_ports(2)
            commands = []
            for node, words in enumerate(self.nodes):
                role = self._head(port, api_servers) if node == 0 else self._headless(node)
                own = {NODE_VARIABLE: str(node)} | (_as_own_host(node) if self.one_gpu else {})
                order = {
                    "words": [*self._shared(scratch, rpc_port), *role],
                    "variables": variables | own,
                    "folder": os.getcwd(),
                }
                rankstep = self._rankstep if words else _THIS_RANKSTEP
                commands.append([*words, *rankstep, "node", *switchboard.expect_node(node, order)])
            agents = ProcessTree(commands, None, os.environ, arm_folder / "vllm.log")
            stack.callback(agents.close, GRACE_SECONDS)
            try:
                yield Running(f"http://127.0.0.1:{port}", agents, switchboard, scratch)
            finally:
                switchboard.hang_up()
                # Killing ssh would not show when its node is free for the next start.
                agents.wait(GRACE_SECONDS + 15)

    @functools.cached_property
    def _rankstep(self) -> Sequence[str]:
        """A container has its own on the PATH. Over ssh a shared environment is not activated."""
        probe = [*next(filter(None, self.nodes)), "rankstep", "--version"]
        with contextlib.suppress(OSError):
            if not (self.on_cpu or _status_of(probe)):
                return ["rankstep"]
        return _THIS_RANKSTEP

    def _variables(self, scratch: Path, api_servers: int | None) -> dict[str, str]:
        variables = dict(_VARIABLES)
        if api_servers == 1:
            # As in a caller's own process, which a dead engine does not end.
            variables["VLLM_KEEP_ALIVE_ON_ENGINE_DEATH"] = "1"
        if self.on_cpu:
            variables |= cpu.prepare_for_launch(scratch, self.options, one_host=not self.nodes[1:])
        return variables

    def _shared(self, scratch: Path, rpc_port: int) -> list[str]:
        options = self.options
        module = "rankstep.stress.vllm.cpu.command" if self.on_cpu else "vllm.entrypoints.cli.main"
        words = ["-m", module, "serve", options.model or str(scratch / cpu.MODEL_FOLDER)]
        words += ["--enable-expert-parallel", f"--data-parallel-size={options.dp}"]
        words += [f"--tensor-parallel-size={options.tp}"]
        words += [f"--pipeline-parallel-size={options.pp}"] * (options.pp > 1)
        words += ["--no-async-scheduling"] * (not options.async_scheduling)
        if self.nodes[1:]:
            words += [f"--data-parallel-size-local={options.dp // len(self.nodes)}"]
            words += [f"--data-parallel-address={self.address or '127.0.0.1'}"]
            words += [f"--data-parallel-rpc-port={rpc_port}"]
        if self.one_gpu:
            # A rank that measured its free memory would count its neighbours' as its own.
            words += [f"--gpu-memory-utilization={_MEMORY_SHARE / options.dp}"]
            words += [f"--kv-cache-memory-bytes={_CACHE_BYTES}"]
        return words

    def _head(self, port: int, api_servers: int | None) -> list[str]:
        """The user's words win, except over what a scenario needs."""
        # On loopback, because anyone who reaches the control routes can stop the server.
        words = ["--host=127.0.0.1", f"--port={port}", *self.engine_words]
        needed = [f"--api-server-count={api_servers}", f"--middleware={_MIDDLEWARE}"]
        return words + needed * bool(api_servers)

    def _headless(self, node: int) -> list[str]:
        first_rank = node * self.options.dp // len(self.nodes)
        return ["--headless", f"--data-parallel-start-rank={first_rank}", *self.engine_words]


_THIS_RANKSTEP = (sys.executable, "-m", "rankstep")


def _status_of(command: Sequence[str]) -> int:
    return subprocess.run(command, input=b"", capture_output=True, check=False).returncode


def _as_own_host(node: int) -> dict[str, str]:
    """NCCL refuses two ranks on one device of one host. Ranks on two hosts talk over sockets."""
    return {
        "NCCL_HOSTID": f"rankstep-{node}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_HOST_IP": "127.0.0.1",
    }
