"""The cluster's first process. It imports vLLM once, and forks a front end for each fresh start.

The front end starts the engines, then runs the scenarios that it is sent. Under spawn every child
of vLLM imports this module again, which is how each gets its probe.
"""

from __future__ import annotations

import asyncio
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from rankstep.stress import processes
from rankstep.stress.options import Options
from rankstep.stress.vllm.controls import CONTROLS
from rankstep.stress.vllm.cpu import engine, environment, probe
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.layout import (
    FAULTY_STARTS,
    HYBRID,
    IN_PROCESS,
    RAY_EXECUTORS,
    Layout,
    command_line,
)
from rankstep.stress.vllm.scenarios import RUNNABLE
from rankstep.stress.vllm.servers import HttpServer, InProcessServer, Server

_SCRATCH = Path.cwd()
_USED_BY_ENGINES = ("v1.core.sched.async_scheduler", "v1.executor.multiproc_executor", "kernels")


def main() -> None:
    private_network = processes.enter_private_network()
    processes.die_with_parent()
    harness = Connection(os.dup(0))
    # The imports make little garbage, and looking for it takes a large part of their time.
    gc.disable()
    _prepare_for_vllm()
    _preload()
    if private_network:
        # vLLM picks a free port long before it binds it, and gloo may take it meanwhile.
        network = vars(importlib.import_module("vllm.utils.network_utils"))
        network["_get_open_port"] = lambda *_, **__: processes.unshared_port(_SCRATCH / "ports")
    while True:
        layout, options, *_ = harness.recv()
        # Anything else is an order that came too late for the last front end.
        if isinstance(layout, Layout):
            _preload_for(layout)
            os.waitpid(_fork(_be_front_end, harness, layout, options, private_network), 0)


def _preload() -> None:
    """What is imported before the fork is imported once, not by each engine at each start."""
    importlib.import_module("vllm.v1.engine.async_llm")
    if environment.worker() != "light":
        folder = "emulated" if environment.worker() == "emulated" else "runner"
        importlib.import_module(f"rankstep.stress.vllm.cpu.{folder}.worker")
    for module in _USED_BY_ENGINES:
        with suppress(ImportError):
            importlib.import_module(f"vllm.{module}")


def _preload_for(layout: Layout) -> None:
    if layout.topology not in IN_PROCESS:
        importlib.import_module("vllm.entrypoints.cli.serve")
    engine.prepare_process()
    if environment.worker() != "light":
        from rankstep.stress.vllm.cpu.runner.checkpoint import Shape, make_weights

        # It imports the model's code from `transformers`.
        make_weights(0, Shape(layout.dp, layout.variant == HYBRID, layout.dense))
    # Or each child's first collection would copy every page.
    gc.freeze()
    gc.enable()


def _fork(function: Callable[..., object], *args: object) -> int:
    if pid := os.fork():
        return pid
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
    # vLLM's own shutdown can wait for ever on a stuck engine. The harness does the cleaning.
    os._exit(1)


def _become_cluster_member() -> None:
    processes.die_with_parent()
    # The parent may have died before that took effect.
    if os.getsid(os.getppid()) != os.getsid(0):
        os._exit(1)
    # As under spawn. Or `vllm serve` would take a SIGTERM to its forked engine for its own.
    signal.set_wakeup_fd(-1)
    probe.install(_SCRATCH)


def _prepare_for_vllm() -> None:
    os.register_at_fork(after_in_child=_become_cluster_member)
    engine.sleep_instead_of_yielding()
    if control := CONTROLS.get(os.environ[environment.CONTROL_VARIABLE]):
        control.apply()


def _be_front_end(
    harness: Connection, layout: Layout, options: Options, private_network: bool
) -> None:
    harness.send(os.getpid())
    probe.ROLES[os.getpid()] = {"role": "front end"}
    environment.choose_runner(layout)
    if layout.executor in RAY_EXECUTORS:
        engine.start_ray(layout)
    if layout.variant in FAULTY_STARTS:
        # That start never ends, so the scenario watches it from outside.
        _fork(lambda: asyncio.run(_in_process(layout, options)))
        connecting = asyncio.sleep(0, list[Server]())
    elif layout.topology in IN_PROCESS:
        connecting = _in_process(layout, options)
    else:
        # Forked before there is an event loop.
        connecting = _over_http(*_start_servers(layout, options))

    async def run_orders() -> None:
        servers, reference = await connecting, environment.make_reference(options, layout)
        # The first one is slow, and would look like a hang.
        await asyncio.gather(*(server.rpc("begin_scenario", os.devnull) for server in servers))
        harness.send(private_network)
        while True:
            name, given, history, members = await asyncio.to_thread(harness.recv)
            await asyncio.gather(*(s.rpc("begin_scenario", str(history)) for s in servers))
            group = Group(servers, layout, history, members, reference)
            with closing(group.history):
                await RUNNABLE[name].run(group, given)

    # Not `asyncio.run`, which would wait for the calls of a stuck group on its way out.
    asyncio.new_event_loop().run_until_complete(run_orders())


async def _in_process(layout: Layout, options: Options) -> list[Server]:
    llm = engine.start_front_end(layout, options)
    # A first request would ask this of every rank, and so could not pass a gate.
    await llm.get_supported_tasks()
    return [InProcessServer(llm, range(layout.dp))]


def _start_servers(layout: Layout, options: Options) -> tuple[list[HttpServer], list[int]]:
    """Also returns the process of each stock `vllm serve` command."""
    from vllm.entrypoints.cli import main

    served = layout.ranks_by_server()
    rpc_port, *ports = processes.free_ports(1 + len(served))
    commands = []
    parts = [range(1), range(1, layout.dp)] if layout.topology == "headless" else served
    for number, ranks in enumerate(parts):
        arguments = engine.engine_arguments(layout, options)
        arguments |= layout.place(ranks, "127.0.0.1", rpc_port)
        if "headless" not in arguments:
            count = 2 if layout.topology == "api-servers" else 1
            arguments |= {"host": "127.0.0.1", "port": ports[number], "api_server_count": count}
        sys.argv = ["vllm", "serve", environment.model_folder(layout), *command_line(arguments)]
        commands.append(_fork(main.main))
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    return list(map(HttpServer, urls, served)), commands


async def _over_http(servers: list[HttpServer], commands: list[int]) -> list[Server]:
    starting = asyncio.gather(*(server.wait_until_up() for server in servers))
    while not (await asyncio.wait([starting], timeout=0.2))[0]:
        if not all(map(processes.is_running, commands)):
            os._exit(1)
    await starting
    return list(servers)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":
    _become_cluster_member()
    _prepare_for_vllm()
    if sys.argv[1:2] == ["serve"]:
        # A spawned API server builds the model's configuration again.
        engine.prepare_process()
