"""The scenarios that carry out plans: `hammer`, `explore`, `differential` and their variants."""

from __future__ import annotations

import asyncio
import re
import signal
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from rankstep.hazards import Change, Era
from rankstep.stress.history import Event
from rankstep.stress.target import Feature
from rankstep.stress.vllm.generators import (
    draw_careful,
    draw_overlapping,
    draw_training_step,
    draw_with_fault,
)
from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.layout import (
    INJECTED,
    PEER_SECONDS,
    STALL_SECONDS,
    STRUCK,
    WEIGHT_TRANSFER,
)
from rankstep.stress.vllm.performer import CALLS_OVERLAP, REQUEST_MEETS_PAUSE, Performer, observe
from rankstep.stress.vllm.plan import Step, parse_plan
from rankstep.stress.vllm.scenarios.answers import send_unreadable
from rankstep.stress.vllm.scenarios.failures import ANY_ERROR, FAULT, expect_health, expect_service
from rankstep.stress.vllm.scenarios.rpcs import polled_rpc
from rankstep.stress.vllm.scenarios.scenario import Scenario, scenario
from rankstep.stress.vllm.scenarios.transfers import forget_trainer, joined_trainer
from rankstep.stress.vllm.transfer import Transfer

_MAX_BACKLOG = 24
# What an error must say of each fault, if not that a process has died.
_CAUSES = {
    "raise": INJECTED,
    "raise-late": INJECTED,
    "unsendable": "cannot be sent",
    "unpicklable": "pickle",
    "unreadable": "Expected `int`",
    # An engine may see its peer end before it is ended itself.
    "shut-down": "shut(ting)? down|has (died|gone)",
}
# The errors of a call that comes at a bad moment, and of a question that the ranks differ on.
_NO_FAULT = "before the weight update has|resume.* has not come|returned different"
# Less than a late error takes.
_HASTY_SECONDS = 0.3
_BAD_CALL = "missing 1 required"
_FAULT_SECONDS = STALL_SECONDS + 2 * PEER_SECONDS


def _training_loop(
    name: str, summary: str, before: str, after: str, *needs: Feature, cycles: int = 8, **more: Any
) -> Scenario:
    """Bursts of requests against an update, and the steps `before` and `after` it. No gates."""

    async def cycle(group: Group, rng: Random) -> None:
        # On real servers the update loads nothing, so a sleep must keep the weights.
        level, servers = 2 if group.reference else 1, len(group.servers)
        plan = draw_training_step(rng, group.dp, before, after, servers=servers, level=level)
        if len(group.open_requests) > _MAX_BACKLOG:
            await group.settle()
        await Performer(group).perform(parse_plan(plan))

    races = (REQUEST_MEETS_PAUSE,)
    return Scenario(name, summary, races, cycles, cycle, needs, least_tp_alone=1, **more)


HAMMER = _training_loop(
    "hammer",
    "seeded bursts of requests and aborts against pause, update and resume in all modes",
    "pause:{mode}",
    "resume",
    cycles=40,
    by_default=True,
)
_RETRIES = _training_loop(
    "retries",
    "hammer with every pause and resume sent twice, and then a pause in another mode",
    "pause:{mode}&,wait:{gap},pause:{mode},join,{last}",
    "resume&,wait:{gap},resume",
    Feature.ONE_SERVER,
    cycles=12,
)
# Each is written from a framework's order of calls. Its own client code runs only in the tests.
_FRAMEWORKS = (
    _training_loop(
        "verl",
        "pause, drain, sleep, wake weights, update, wake KV, resume",
        "pause:abort+clear,wait-for-drain,sleep:abort+level={level},wake:weights",
        "wake:kv_cache,resume",
        Feature.SLEEP,
        Feature.ONE_SERVER,
    ),
    _training_loop(
        "prime-rl",
        "keep mode; one server's calls are retried",
        "pause:keep&,wait:{gap},pause:keep+server={server},join",
        "resume&,wait:{gap},resume:server={server}",
        prefers="external",
    ),
    _training_loop(
        "skyrl",
        "keep mode; start, update and finish",
        "pause:keep,start",
        "finish,resume",
        prefers="external",
    ),
    _training_loop(
        "trl", "start, update and finish, with no pause", "start", "finish", prefers="serve"
    ),
    _training_loop(
        "areal",
        "an abort-mode pause and resume within another",
        "pause:abort+clear,pause:abort+clear",
        "resume,resume",
        prefers="serve",
    ),
)


async def _explore(group: Group, plan: list[Step]) -> None:
    performer = Performer(group, overlapping=True)
    allowed = {"resume": {"may_fail_with": "still in flight"}}
    if group.layout.topology == "api-servers":
        # Two API servers may see different moments of the same call, as on stock.
        allowed["ask"] = {"may_fail_with": "different"}
    await performer.perform(plan, lambda step: performer.call(step, **allowed.get(step.verb, {})))
    if not group.llm:
        # A call whose connection was dropped may still be on its way through the API server.
        await asyncio.sleep(0.1)
    await group.wake_up()
    await group.resume()
    await group.drain()


async def _explore_again(group: Group, steps: str) -> None:
    # The given steps may hold no overlap, and are the race themselves.
    group.reached(CALLS_OVERLAP)
    await _explore(group, parse_plan(steps))


@scenario(
    "explore",
    CALLS_OVERLAP,
    cycles=20,
    needs=(Feature.GATES, Feature.SLEEP, Feature.ONE_SERVER, Feature.RESTARTS),
    replay=_explore_again,
)
async def _explore_drawn(group: Group, rng: Random) -> None:
    """Seeded control calls that overlap and are cancelled; a failure is shrunk."""
    await _explore(group, draw_overlapping(rng, group.dp))


def _has_trainer(group: Group) -> bool:
    return bool(group.llm and getattr(group.llm.vllm_config, "weight_transfer_config", None))


async def _strike(group: Group, fault: str, transfer: Transfer | None) -> None:
    """A fault in a worker or in the trainer waits for its call. The others strike at once."""
    kind, *where = fault.split(".")
    if where[1:]:
        seconds = 1 if kind == "raise-late" else STALL_SECONDS
        # A running step may meet the fault before this call has been answered.
        await group.rpc("fault_in_call", kind, *where, str(seconds), STRUCK, **ANY_ERROR)
    elif where == ["trainer"]:
        if transfer:
            transfer.tell_trainer("fault", kind)
    else:
        Path(STRUCK).touch()
        if kind == "unreadable":
            await send_unreadable(group, int(where[0]) % group.dp)
        elif kind == "shut-down":
            await group.in_time(asyncio.to_thread(group.llm.shutdown), _FAULT_SECONDS)
        else:
            for process in group.processes("coordinator"):
                group.signal(process, signal.SIGKILL)


async def _pause_separate_servers(group: Group) -> bool:
    """Their callers must do so before an update."""
    return len(group.servers) == 1 or await group.pause("keep", **ANY_ERROR)


async def _update(group: Group, step: Step, transfer: Transfer | None) -> None:
    if not await _pause_separate_servers(group):
        return
    if transfer and step.verb == "transfer":
        await transfer.update(**ANY_ERROR)
    elif step.argument == "hasty":
        version = next(group.versions)
        how = {"timeout": _HASTY_SECONDS, "version": version, **ANY_ERROR}
        await group.rpc("load_version", str(version), **how)
        group.errors.clear()
    else:
        await group.update(method="load_own" if step.argument else "load_version", **ANY_ERROR)


async def _explore_fault(group: Group, plan: list[Step]) -> None:
    """Every call must return, the errors must name the fault, and a repair must work."""
    # Calls that overlap could reach separate servers in different orders.
    updating, performer = asyncio.Lock(), Performer(group, overlapping=len(group.servers) == 1)
    transfer = await joined_trainer(group) if _has_trainer(group) else None
    Path(STRUCK).unlink(missing_ok=True)

    async def add_lora(_: object) -> None:
        from vllm.lora.request import LoRARequest

        is_added = await group.llm.add_lora(LoRARequest("adapter", next(group.versions), "nowhere"))
        group.expect(not (is_added and Path(STRUCK).exists()), "a refused LoRA counts as added")

    async def call(step: Step) -> None:
        if step.verb == "fault":
            await _strike(group, step.argument, transfer)
        elif step.verb == "lora":
            await group.call("add_lora", add_lora, **ANY_ERROR)
        elif step.verb == "note":
            await group.rpc("note", "this", server=0, **ANY_ERROR)
        elif step.verb == "bad-call":
            await group.rpc("note", server=-1, may_fail_with=_BAD_CALL)
            group.errors.pop()
        elif step.verb not in ("update", "transfer"):
            await performer.call(step, **ANY_ERROR)
        else:
            # A training loop makes one update at a time, and none after an error.
            async with updating:
                if not _errors(group):
                    await _update(group, step, transfer)

    async def perform_and_serve() -> None:
        await performer.perform(plan, call)
        await group.wake_up(**ANY_ERROR)
        await group.resume(**ANY_ERROR)
        # The caller of a resume that has failed knows that its requests must wait.
        if await group.wake_up(**ANY_ERROR) or not await group.servers[0].is_healthy():
            for rank in range(group.dp):
                group.submit(rank)
            await group.drain()

    # The time that a fault may cost begins when it strikes, however slow the steps before it were.
    performing = asyncio.ensure_future(perform_and_serve())
    while not (performing.done() or Path(STRUCK).exists()):
        await asyncio.wait([performing], timeout=0.1)
    await group.in_time(performing, _FAULT_SECONDS)
    _judge_errors(group, next((step.argument for step in plan if step.verb == "fault"), ""))
    await group.in_time(_repair(group, transfer), _FAULT_SECONDS)


async def _repair(group: Group, transfer: Transfer | None) -> None:
    """A group whose /health passes must take a whole update, and then give its tokens."""
    if transfer and _errors(group):
        # Workers that wait for a broadcast are freed by the trainer's end.
        forget_trainer(group)
        # For the monitors to see that.
        await asyncio.sleep(1.5)
    how = ANY_ERROR
    is_awake = await group.wake_up(**how)
    if is_awake and transfer:
        await transfer.finish(**how)
    may_update = is_awake and await _pause_separate_servers(group)
    if may_update and await group.update(**how) and await group.resume(**how):
        group.errors.clear()
        await expect_service(group)
    else:
        # As on stock, a paused rank does not notice that another server's has died.
        await expect_health(group, False, any)
        group.is_lost = True


def _errors(group: Group) -> list[str]:
    # Only another server's ranks may take a call up later than the peer timeout.
    excused = f"{_NO_FAULT}|did not take up" if group.servers[1:] else _NO_FAULT
    return [error for error in group.errors if not re.search(excused, error)]


def _judge_errors(group: Group, fault: str) -> None:
    kind, _, where = fault.partition(".")
    errors, has_struck = _errors(group), Path(STRUCK).exists()
    if has_struck:
        group.reached(FAULT)
    # A fault that has not struck would strike in the next plan.
    group.is_lost = not has_struck
    if kind in ("stall", "refuse") or not has_struck:
        group.expect(not errors, f"nothing has gone wrong, and a call has failed: {errors[:1]}")
        return
    words = [_CAUSES.get(kind, "has (died|gone)")]
    if where == "trainer":
        words = ["trainer"]
    elif where[0].isdigit():
        number, *method = where.split(".")
        words.append(f"rank {int(number) // group.layout.tp if method else number}")
    for error in errors if where not in ("coordinator", "front-end") else ():
        # `vllm serve` ends with its engines.
        group.expect(re.search(r"rank \d|^Unreachable", error), f"an error names no rank: {error}")
    is_named = any(all(re.search(word, error) for word in words) for error in errors)
    group.expect(is_named, f"no error has {words}: {errors[:3]}")


@scenario(
    "explore-faults",
    FAULT,
    cycles=3,
    needs=(Feature.TOKEN_REFERENCE, Feature.SLEEP, Feature.OWN_ENGINES, Feature.RESTARTS),
    least_tp_alone=2,
    variant=WEIGHT_TRANSFER,
    kills_group=True,
    restarts=True,
    replay=lambda group, steps: _explore_fault(group, parse_plan(steps)),
)
async def _explore_drawn_fault(group: Group, rng: Random) -> None:
    """Explore, while one process raises, stalls, is killed or gives a bad answer."""
    trainer, staged = _has_trainer(group), hasattr(group.llm, "start_weight_update")
    sizes, over_http = (group.dp, group.layout.tp), not group.llm
    plan = draw_with_fault(rng, *sizes, trainer=trainer, staged=staged, over_http=over_http)
    await _explore_fault(group, plan)


async def _observe_drawn(group: Group, rng: Random, *, shut_down: bool = False) -> None:
    workers = group.layout.workers
    await observe(group, draw_careful(rng, group.dp, workers=workers, shut_down=shut_down))


# ../differential.py runs these two on each arm, and compares.
DIFFERENTIAL = Scenario(
    name="differential",
    summary="with --compare: seeded plans of every kind of call must do what they do on stock",
    races=(CALLS_OVERLAP,),
    default_cycles=50,
    cycle=_observe_drawn,
    needs=(Feature.GATES, Feature.FRONT_END, Feature.SLEEP, Feature.RESTARTS),
    least_tp_alone=1,
    compares_arms=True,
    replay=observe,
)
DIFFERENTIAL_SHUTDOWN = replace(
    DIFFERENTIAL,
    name="differential-shutdown",
    cycle=lambda group, rng: _observe_drawn(group, rng, shut_down=True),
    kills_group=True,
)


def _as_on_stock(
    name: str, summary: str, holds: Callable[[Event], bool], *plans: str, **more: Any
) -> Scenario:
    """Plans that stock serves, and that a rule about the order of calls could break."""

    async def cycle(group: Group, _: Random) -> None:
        await group.settle()
        for plan in plans:
            observed = await observe(group, plan)
            errors = [answer for answer in observed["answers"].values() if "raises" in answer]
            group.expect(holds(observed) and not errors, f"unlike stock: {observed}")

    needs = Feature.GATES, Feature.FRONT_END, Feature.TOKEN_REFERENCE
    return Scenario(name, summary, (CALLS_OVERLAP,), 1, cycle, needs, **more)


def _request_ends(*outcomes: str) -> Callable[[Event], bool]:
    def holds(observed: Event) -> bool:
        [request] = observed["requests"].values()
        return request["outcome"] in outcomes and request["tokens"] == request["due"]

    return holds


_LORA_EFFECTS = ["add LoRA", "pin LoRA", "remove LoRA"]
_EFFECTS_IN_ORDER = ["note 2", "note 3", *_LORA_EFFECTS, "save 7", "reset mm", "reset encoder"]
AS_ON_STOCK = (
    polled_rpc,
    _as_on_stock(
        "abort-cuts-wait",
        "an abort must end a pause or sleep that waits for a long request",
        _request_ends("aborted"),
        "long:0,pause:wait&,rpc:all&,pause:abort,join",
        "long:1,sleep:wait&,pause:abort,join",
        "long:0,pause:wait&,sleep:abort,join",
    ),
    _as_on_stock(
        "paired-rpcs",
        "the last rank receives in a second RPC what rank 0 sends in the first",
        lambda observed: observed["effects"][-1][-1:] == ["received 1"],
        "send&,receive,join",
        "send&,wait:50,receive,join",
    ),
    _as_on_stock(
        "request-behind-pause",
        "a request that is sent after a waiting abort must not be aborted",
        # From 0.33 a paused engine turns it away.
        _request_ends("complete", "rejected"),
        "hold:all&,pause:abort&,short:0&,wait:50,release,join,resume",
        "hold:1&,pause:abort&,short:0&,wait:50,release,join,resume",
    ),
    _as_on_stock(
        "request-behind-update",
        "a request that is sent after a waiting update must get the new weights",
        _request_ends("complete"),
        "hold:1&,load&,short:0&,wait:50,release",
    ),
    _as_on_stock(
        "calls-keep-order",
        "calls to one engine, LoRA calls, a save and cache resets must follow a waiting RPC",
        lambda observed: observed["effects"][0] == _EFFECTS_IN_ORDER,
        "hold:1&,rpc:all&,rpc:0&,lora:add&,lora:pin&,lora:remove&,save&,reset:mm&,reset:encoder&,"
        "wait:50,release",
    ),
    _as_on_stock(
        "rpc-during-shutdown",
        "a request must finish within shutdown_timeout, although SIGTERM meets an RPC",
        _request_ends("complete"),
        "medium:0,hold:all?&,wait:50,sigterm,release",
        era=Era(since=Change.SHUTDOWN_DRAINS),
        kills_group=True,
    ),
)
