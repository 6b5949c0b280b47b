"""The cluster's first process. It imports vLLM once, and forks a front end for each fresh start.

The front end starts the engines, then runs the scenarios that it is sent. Under spawn every child
of vLLM imports this module again, which is how each gets its probe.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import os
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from rankstep.stress import history
from rankstep.stress.controls import CONTROLS
from rankstep.stress.cpu import confinement, environment, probe
from rankstep.stress.group import Group
from rankstep.stress.options import Options
from rankstep.stress.scenarios import SCENARIOS

_SCRATCH = Path.cwd()


def main(brief: dict[str, Any]) -> None:
    private_network = confinement.enter_private_network()
    confinement.die_with_parent()
    if os.getppid() != brief["harness"]:
        return
    _prepare_for_vllm()
    importlib.import_module("rankstep.stress.cpu.front_end")
    while front_end := os.fork():
        os.waitpid(front_end, 0)
        (_SCRATCH / environment.FRONT_END_ENDED).touch()
        # The harness removes the file when the old engines are gone and it wants new ones.
        while (_SCRATCH / environment.FRONT_END_ENDED).exists():
            time.sleep(0.02)
    asyncio.run(_serve(brief["arm"], Options(**brief["options"]), private_network))


def _become_cluster_member() -> None:
    confinement.die_with_parent()
    # The parent may have died before that took effect.
    if os.getpgid(os.getppid()) != os.getpgrp():
        os._exit(1)
    probe.install(_SCRATCH)


def _prepare_for_vllm() -> None:
    os.register_at_fork(after_in_child=_become_cluster_member)
    if control := CONTROLS.get(os.environ[environment.CONTROL_VARIABLE]):
        control.apply()


async def _serve(arm: str, options: Options, private_network: bool) -> None:
    from rankstep.stress.cpu.front_end import start_front_end

    try:
        llm = start_front_end(options)
        processes: list[dict[str, Any]] = []
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            order = json.loads(line)
            scenario = SCENARIOS[order["scenario"]]
            group = Group(llm, options.dp, Path(order["history"]))
            with closing(group.history):
                await llm.collective_rpc("begin_scenario", args=(order["history"],))
                processes = processes or await _list_processes(group)
                group.history.record(
                    "begin",
                    format=history.FORMAT,
                    scenario=scenario.name,
                    races=scenario.races,
                    arm=arm,
                    dp=options.dp,
                    seed=options.seed,
                    private_network=private_network,
                    processes=processes,
                )
                await scenario.run(group, options)
    except Exception:
        traceback.print_exc()
    # vLLM's own shutdown can wait for ever on a stuck engine. The harness does the cleaning.
    os._exit(1)


async def _list_processes(group: Group) -> list[dict[str, Any]]:
    coordinator = group.llm.engine_core.resources.coordinator.proc.pid
    roles: dict[int, dict[str, Any]] = {
        os.getpid(): {"role": "front end"},
        coordinator: {"role": "coordinator"},
    }
    for rank in range(group.dp):
        [(engine, worker)] = await group.ask(rank, "collective_rpc", "process_ids")
        roles[engine] = {"role": "engine", "rank": rank}
        roles[worker] = {"role": "worker", "rank": rank}
    return [{**role, **probe.collect_ledger(_SCRATCH, pid)} for pid, role in roles.items()]


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
elif __name__ == "__mp_main__":
    _become_cluster_member()
    _prepare_for_vllm()
