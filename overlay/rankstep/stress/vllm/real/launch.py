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
from rankstep.stress.display import Display
from rankstep.stress.options import STOCK, Options
from rankstep.stress.processes.ports import free_ports
from rankstep.stress.processes.tree import ProcessTree
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.vllm.cpu import environment as cpu
from rankstep.stress.vllm.cpu.cluster import root_cause
from rankstep.stress.vllm.real.access import Access, Workload
from rankstep.stress.vllm.real.drive import Target, drive
from rankstep.stress.vllm.real.preflight import examine
from rankstep.stress.vllm.scenarios import RUNNABLE
from rankstep.stress.vllm.servers.http import HttpServer, connected

_START_SECONDS = 3600
# Time for srun or vLLM to take their own processes along.
_GRACE_SECONDS = 5


@dataclass(frozen=True)
class Launch:
    engine_words: Sequence[str]
    # For each node, the words that run a command there.
    nodes: Sequence[Sequence[str]]
    address: str | None
    cpu_workers: bool
    access: Access
    workload: Workload

    def run_arm(self, arm: str, folder: RunFolder, display: Display) -> None:
        arm_folder, waiting = folder.new_arm_folder(arm), list(folder.options.scenarios)
        while waiting:
            display.launching(arm, f"vllm serve {folder.options.model or 'with CPU workers'}")
            with self._started(arm, arm_folder, folder.options) as (url, tree):
                if asyncio.run(self._run(arm, waiting, url, tree, folder, display)):
                    raise KeyboardInterrupt

    def commands(
        self, options: Options, serve: Sequence[str], port: int, rpc_port: int
    ) -> list[list[str]]:
        """One for each node. The user's words come last, and so win."""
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
    def _started(
        self, arm: str, arm_folder: Path, options: Options
    ) -> Iterator[tuple[str, ProcessTree]]:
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
        commands = self.commands(options, serve, port, rpc_port)
        whole = [
            [*node, *settings, *words] for node, words in zip(self.nodes, commands, strict=True)
        ]
        tree = ProcessTree(whole, None, os.environ, arm_folder / "vllm.log")
        try:
            yield f"http://127.0.0.1:{port}", tree
        finally:
            tree.close(_GRACE_SECONDS)
            shutil.rmtree(scratch, ignore_errors=True)

    async def _run(
        self,
        arm: str,
        waiting: list[str],
        url: str,
        tree: ProcessTree,
        folder: RunFolder,
        display: Display,
    ) -> int:
        def cause_of_death() -> str | None:
            return None if tree.alive() else f"{root_cause(tree.output())} (see {tree.log})"

        async with connected([url], self.access.api_key, self.access.tls) as servers:
            await _wait_until_up(servers[0], tree)
            if cause := cause_of_death():
                raise UsageError(f"vLLM failed to start: {cause}")
            deployment = await examine(servers, self.workload)
            folder.tested, folder.evidence = f"vLLM {deployment.version}", deployment.evidence
            for line in deployment.who_runs_what():
                display.say(line)
            if arm != STOCK and not deployment.fixes:
                raise UsageError(f"the overlay is not on: {'; '.join(deployment.who_runs_what())}")
            records = tree.log.with_name(RECORDS)
            target = Target(servers, deployment, self.workload, records, cause_of_death)
            while waiting:
                interrupts = await drive(RUNNABLE[waiting.pop(0)], arm, target, folder, display)
                if interrupts or folder.results[-1].verdict.failed:
                    return interrupts
        return 0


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
