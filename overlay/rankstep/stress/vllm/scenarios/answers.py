"""Failures that lose an answer or falsify it. Each call must end, and say what is so."""

from __future__ import annotations

import asyncio
import functools
import random
import signal
import time

from rankstep.stress.target import Feature
from rankstep.stress.vllm.gates import call_meets_forward
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.layout import INJECTED, STALL_SECONDS
from rankstep.stress.vllm.scenarios.failures import (
    ANY_ERROR,
    FAULT,
    expect_errors,
    failure,
    load_all_ranks,
    soon,
)
from rankstep.stress.vllm.servers import Server

# vLLM gives its engines a while to finish their requests, and then kills them.
_SHUTDOWN_SECONDS = 45
# vLLM gives the peers of a dead engine 5 s to end by themselves.
_END_SECONDS = 10
_ROLES = ("engine", "worker")
_IN_PROCESS = (Feature.LIGHT_WORKER, Feature.FRONT_END, Feature.RESTARTS)
_OVER_HTTP = (Feature.LIGHT_WORKER, Feature.HTTP, Feature.RESTARTS)
_SERVERS = (Feature.LIGHT_WORKER, Feature.SEPARATE_SERVERS)
_GATED_SERVER = (Feature.GATES, Feature.HTTP, Feature.ONE_SERVER, Feature.TOKEN_REFERENCE)
_scenario = functools.partial(failure, needs=_IN_PROCESS, least_tp_alone=1)


async def _strike_last(group: Group, fault: str, method: str, seconds: float = 0) -> str:
    """Prepare a fault in the last worker, and return what an error must call its rank."""
    victim = group.dp * group.layout.workers - 1
    await group.rpc("fault_in_call", fault, str(victim), method, str(seconds))
    group.reached(FAULT)
    return f"rank {group.dp - 1}"


async def _expect_requests_to_fail(group: Group, *words: str) -> None:
    for rank in range(group.dp):
        group.submit(rank)
    await soon(group, group.drain())
    expect_errors(group, *words)


@_scenario("unsendable-result", kills_group=False)
async def _unsendable_result(group: Group, _: random.Random) -> None:
    """An RPC's result cannot be sent; only that call must fail."""
    rank = await _strike_last(group, "unsendable", "note")
    request = group.submit(group.dp - 1, max_tokens=400)
    await eventually(lambda: group.begun(request))
    call = asyncio.create_task(group.rpc("note", "this", **ANY_ERROR))
    # The front end reads nothing meanwhile, so tokens queue up before and behind the answer.
    await asyncio.sleep(0.001)
    time.sleep(0.5)
    await call
    expect_errors(group, rank, "cannot be sent")


@_scenario("unpicklable-result")
async def _unpicklable_result(group: Group, _: random.Random) -> None:
    """A worker cannot send an RPC's result; the call must fail."""
    rank = await _strike_last(group, "unpicklable", "note")
    await soon(group, group.rpc("note", "this", **ANY_ERROR))
    # A light worker that is alone has no store through which to tell the cause.
    expect_errors(group, rank, "pickle" if group.dp * group.layout.workers > 1 else "has died")


async def send_unreadable(group: Group, rank: int) -> None:
    """A priority that is no integer passes the front end, and not the engine's decoder."""
    from vllm.sampling_params import SamplingParams

    async def generate(_: Server) -> None:
        prompt, sampling = (
            {"prompt_token_ids": group.prompt(0, 20)},
            SamplingParams(detokenize=False),
        )
        async for _output in group.llm.generate(
            prompt, sampling, "bad", priority=0.5, data_parallel_rank=rank
        ):
            pass

    await soon(group, group.call("generate", generate, **ANY_ERROR))


@_scenario("unreadable-request")
async def _unreadable_request(group: Group, _: random.Random) -> None:
    """An engine cannot decode a request; all requests must end."""
    await load_all_ranks(group)
    group.reached(FAULT)
    await send_unreadable(group, group.dp - 1)
    await _expect_requests_to_fail(group, f"rank {group.dp - 1}", "Expected `int`")


@_scenario("late-error", least_tp_alone=2)
async def _late_error(group: Group, _: random.Random) -> None:
    """An RPC raises after its timeout; the next must fail with that error."""
    rank = await _strike_last(group, "raise-late", "meet_peers", 1)
    await group.rpc("meet_peers", timeout=0.3, may_fail_with="timed out")
    group.errors.clear()
    await group.in_time(group.rpc("note", "next", **ANY_ERROR), STALL_SECONDS)
    expect_errors(group, rank, INJECTED)


@_scenario("old-error", needs=_SERVERS, least_tp_alone=None, kills_group=False)
async def _stale_error(group: Group, _: random.Random) -> None:
    """An RPC fails on one server; a later, slow one on another must succeed."""
    if not await group.rpc("echo", server=-1, may_fail_with="missing 1 required"):
        group.reached(FAULT)
    await group.rpc("fault_in_call", "stall", "0", "echo", str(STALL_SECONDS), server=0)
    await group.in_time(group.rpc("echo", "slow", server=0), STALL_SECONDS)


@_scenario("lone-refusal", kills_group=False)
async def _refusal_of_one_rank(group: Group, _: random.Random) -> None:
    """The last rank refuses a cache reset and a LoRA; the caller must not get True."""
    from vllm.lora.request import LoRARequest

    async def expect_false(name: str, *args: object) -> None:
        async def call(_: Server) -> None:
            answer = await getattr(group.llm, name)(*args)
            group.expect(not answer, f"{name} returned {answer}, though the last rank has refused")

        # From 0.33 vLLM raises when the ranks' answers on a LoRA differ.
        await group.call(name, call, may_fail_with="different")

    # A kept request holds blocks of the cache on its own rank only.
    request = group.submit(group.dp - 1, max_tokens=300)
    await eventually(lambda: group.begun(request))
    await group.pause("keep")
    if group.begun(request):
        group.reached(FAULT)
        await expect_false("reset_prefix_cache")
    await group.resume()
    await _strike_last(group, "refuse", "add_lora")
    await expect_false("add_lora", LoRARequest("adapter", next(group.versions), "/no/adapter"))
    group.errors.clear()


@_scenario("blocked-orphan")
async def _blocked_orphan(group: Group, _: random.Random) -> None:
    """An engine is killed while its worker is blocked; all processes must end."""
    processes = [p for r in range(group.dp) for role in _ROLES for p in group.processes(role, r)]
    await group.rpc("fault_in_call", "outlive-engine", "0", "meet_peers")
    group.reached(FAULT)
    await group.in_time(group.rpc("meet_peers", **ANY_ERROR), _END_SECONDS)
    expect_errors(group, "rank 0")
    ended = await group.wait_until(lambda: not any(map(group.is_running, processes)), _END_SECONDS)
    group.expect(ended, "a process has outlived its job")


@_scenario("no-coordinator", least_tp_alone=None)
async def _requests_without_coordinator(group: Group, _: random.Random) -> None:
    """The coordinator is killed while the group is idle; requests must fail."""
    await group.settle()
    group.signal(group.processes("coordinator")[0], signal.SIGKILL)
    group.reached(FAULT)
    # One at a time, since ranks that all have a request need nobody to wake them.
    for rank in (0, 1, 0):
        group.submit(rank)
        await soon(group, group.drain())
    expect_errors(group, "coordinator")


@_scenario("kept-at-shutdown")
async def _kept_at_shutdown(group: Group, _: random.Random) -> None:
    """The front end shuts down during a pause; the kept requests must end."""
    await load_all_ranks(group)
    await group.pause("keep")
    if group.open_requests:
        group.reached(FAULT)
    await group.in_time(asyncio.to_thread(group.llm.shutdown), _SHUTDOWN_SECONDS)
    await soon(group, group.drain())


@_scenario("cause-over-http", needs=_OVER_HTTP, least_tp_alone=2)
async def _cause_over_http(group: Group, _: random.Random) -> None:
    """An RPC raises on one rank; HTTP clients must get the rank and the cause."""
    await load_all_ranks(group)
    rank = await _strike_last(group, "raise", "meet_peers")
    await soon(group, group.rpc("meet_peers", **ANY_ERROR))
    await soon(group, group.rpc("note", "next", **ANY_ERROR))
    await _expect_requests_to_fail(group, rank, INJECTED)


@_scenario(
    "unpaused-rpc-http",
    needs=_GATED_SERVER,
    least_tp_alone=None,
    kills_group=False,
    cycles=3,
)
async def _unpaused_rpc_over_http(group: Group, rng: random.Random) -> None:
    """unpaused-rpc through vllm serve, whose front end may be the Rust one."""
    update = await call_meets_forward(group, rng.randrange(group.dp), group.update(), FAULT, 64)
    await update
    # The Rust front end does not send concurrent calls to all engines in one order.
    await asyncio.gather(*(group.rpc(name) for name in ("meet_peers", "reset_mm_cache") * 8))
