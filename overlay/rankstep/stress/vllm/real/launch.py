"""`--model`: starts `vllm serve` on one node or several, afresh for each arm and after a hang."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankstep.errors import UsageError
from rankstep.stress.arms import RECORDS, also_for_ray, arm_variables
from rankstep.stress.options import STOCK, Options
from rankstep.stress.processes.ports import free_ports
from rankstep.stress.processes.tree import ProcessTree
from rankstep.stress.runner import ArmRunner
from rankstep.stress.target import Session, Target
from rankstep.stress.vllm.cpu import environment as cpu
from rankstep.stress.vllm.layout import LAUNCHED
from rankstep.stress.vllm.real.access import Access, Workload
from rankstep.stress.vllm.real.preflight import examine
from rankstep.stress.vllm.real.session import ServerSession
from rankstep.stress.vllm.servers.http import HttpServer

_START_SECONDS = 3600
# Time for srun or vLLM to take their own processes along.
_GRACE_SECONDS = 5


@dataclass
class LaunchedTarget(Target):
    """Servers that the harness starts itself, with the user's model or with CPU workers."""

    options: Options
    engine_words: Sequence[str]
    # For each node, the words that run a command there.
    nodes: Sequence[Sequence[str]]
    address: str | None
    cpu_workers: bool
    access: Access
    workload: Workload

    tested = "vLLM"
    evidence = "no server came up"
    offers = LAUNCHED

    def open(self, runner: ArmRunner) -> Session:
        return _LaunchedSession(self, runner)

    def _commands(self, serve: Sequence[str], port: int, rpc_port: int) -> list[list[str]]:
        """One for each node. The user's words come last, and so win."""
        options = self.options
        per_node = options.dp // len(self.nodes)
        shared = [*serve, "--enable-expert-parallel", f"--data-parallel-size={options.dp}"]
        shared += [f"--tensor-parallel-size={options.tp}"]
        shared += [f"--pipeline-parallel-size={options.pp}"] * (options.pp > 1)
        shared += ["--no-async-scheduling"] * (not options.async_scheduling)
        if len(self.nodes) > 1:
            shared += [f"--data-parallel-size-local={per_node}"]
            shared += [
                f"--data-parallel-address={self.address}",
                f"--data-parallel-rpc-port={rpc_port}",
            ]
        # On loopback, because anyone who reaches the control routes can stop the server.
        roles = [["--host=127.0.0.1", f"--port={port}"]]
        roles += [
            ["--headless", f"--data-parallel-start-rank={node * per_node}"]
            for node in range(1, len(self.nodes))
        ]
        return [[*shared, *role, *self.engine_words] for role in roles]

    @contextlib.contextmanager
    def serving(self, arm: str, arm_folder: Path) -> Iterator[tuple[str, ProcessTree]]:
        options = self.options
        variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        serve, scratch = ["vllm", "serve", str(options.model)], arm_folder / "scratch"
        if self.cpu_workers:
            scratch.mkdir(mode=0o700)
            variables |= cpu.prepare_for_launch(scratch, options, one_host=len(self.nodes) == 1)
            command = [sys.executable, "-m", "rankstep.stress.vllm.cpu.command"]
            serve = [*command, "serve", str(scratch / cpu.MODEL_FOLDER)]
        elif not self.nodes[0]:
            serve[:1] = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
        variables = also_for_ray(variables | arm_variables(arm, arm_folder / RECORDS))
        port, rpc_port = free_ports(2)
        settings = ["env", *(f"{name}={value}" for name, value in variables.items())]
        commands = self._commands(serve, port, rpc_port)
        whole = [
            [*node, *settings, *words] for node, words in zip(self.nodes, commands, strict=True)
        ]
        tree = ProcessTree(whole, None, os.environ, arm_folder / "vllm.log")
        try:
            yield f"http://127.0.0.1:{port}", tree
        finally:
            tree.close(_GRACE_SECONDS)
            shutil.rmtree(scratch, ignore_errors=True)


class _LaunchedSession(ServerSession):
    """One arm's `vllm serve`, which is started afresh after a failure."""

    _tree: ProcessTree

    def __init__(self, target: LaunchedTarget, runner: ArmRunner) -> None:
        super().__init__(runner, target.access, target.workload, runner.arm_folder / RECORDS)
        self._target, self._started = target, contextlib.ExitStack()

    def start(self, scenario: str) -> None:
        self.disconnect()
        self._started.close()
        arm, folder, model = self.runner.arm, self.runner.folder, self.runner.options.model
        self.runner.display.starting(arm, f"vllm serve {model or 'with CPU workers'}")
        url, self._tree = self._started.enter_context(
            self._target.serving(arm, self.runner.arm_folder)
        )
        self.connect([url])
        self.complete(_wait_until_up(self.servers[0], self._tree))
        if cause := self.cause_of_death():
            raise UsageError(f"vLLM failed to start: {cause}")
        deployment = self.complete(examine(self.servers, self.workload))
        folder.tested, folder.evidence = f"vLLM {deployment.version}", deployment.evidence
        self.introduce(deployment)
        if arm != STOCK and not deployment.fixes:
            raise UsageError(f"the overlay is not on: {'; '.join(deployment.who_runs_what())}")

    def cause_of_death(self) -> str | None:
        return None if self._tree.alive() else self._tree.cause_of_death()

    def stop(self) -> None:
        with self._started:
            super().stop()


async def _wait_until_up(server: HttpServer, tree: ProcessTree) -> None:
    starting, deadline = (
        asyncio.create_task(server.wait_until_up()),
        time.monotonic() + _START_SECONDS,
    )
    try:
        while tree.alive() and not (await asyncio.wait([starting], timeout=0.2))[0]:
            if time.monotonic() > deadline:
                raise UsageError(f"vLLM did not start in {_START_SECONDS} s; see {tree.log}")
    finally:
        starting.cancel()
