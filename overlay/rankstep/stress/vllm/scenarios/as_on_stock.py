"""Sequences that stock serves, and that a rule about the order of calls could break."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

from rankstep.hazards import Change, Era
from rankstep.stress.history import Event
from rankstep.stress.target import Feature
from rankstep.stress.vllm.differential.perform import CALLS_OVERLAP, perform
from rankstep.stress.vllm.gates import Sightings
from rankstep.stress.vllm.group import Group, eventually
from rankstep.stress.vllm.scenarios.scenario import Scenario

POLLED_UNDER_LOAD = "polled-under-load"
_POLLS = 20
_EFFECTS = {
    "rpc:0": "note 3",
    "lora:add": "add LoRA",
    "lora:pin": "pin LoRA",
    "lora:remove": "remove LoRA",
    "save": "save 7",
    "reset:mm": "reset mm",
    "reset:encoder": "reset encoder",
}


def _scenario(
    name: str, summary: str, plans: list[str], holds: Callable[[Event], bool], **more: Any
) -> Scenario:
    async def cycle(group: Group, _: random.Random) -> None:
        await group.settle()
        for plan in plans:
            observed = await perform(group, plan)
            errors = [answer for answer in observed["answers"].values() if "raises" in answer]
            group.expect(holds(observed) and not errors, f"unlike stock: {observed}")

    needs = Feature.GATES, Feature.FRONT_END, Feature.TOKEN_REFERENCE
    return Scenario(name, summary, (CALLS_OVERLAP,), 1, cycle, needs, **more)


def _requests_end(*outcomes: str) -> Callable[[Event], bool]:
    def holds(observed: Event) -> bool:
        [request] = observed["requests"].values()
        return request["outcome"] in outcomes and request["tokens"] == request["due"]

    return holds


async def _poll_under_load(group: Group, _: random.Random) -> None:
    requests = [group.submit(rank, max_tokens=2000) for rank in range(group.dp)]
    await eventually(lambda: all(map(group.begun, requests)))
    with Sightings(group) as seen:
        for _poll in range(_POLLS):
            await group.rpc("echo", "poll")
        if all(map(group.begun, requests)):
            group.reached(POLLED_UNDER_LOAD)
            dummies = sum(seen.on(rank).count("dummy") for rank in range(group.dp))
            group.expect(not dummies, f"{dummies} dummy batches ran on ranks with live requests")
    for request_id in requests:
        await group.abort(request_id)


AS_ON_STOCK = (
    Scenario(
        name="polled-rpc",
        summary="a local RPC under load must cause no dummy batch on a rank with requests",
        races=(POLLED_UNDER_LOAD,),
        default_cycles=1,
        cycle=_poll_under_load,
    ),
    _scenario(
        "abort-cuts-wait",
        "an abort must end a pause or sleep that waits for a long request",
        [
            "long:0,pause:wait&,rpc:all&,pause:abort,join",
            "long:1,sleep:wait&,pause:abort,join",
            "long:0,pause:wait&,sleep:abort,join",
        ],
        _requests_end("aborted"),
    ),
    _scenario(
        "paired-rpcs",
        "the last rank receives in a second RPC what rank 0 sends in the first",
        ["send&,receive,join", "send&,wait:50,receive,join"],
        lambda observed: observed["effects"][-1][-1:] == ["received 1"],
    ),
    _scenario(
        "request-behind-pause",
        "a request that is sent after a waiting abort must not be aborted",
        [
            f"hold:{whom}&,pause:abort&,short:0&,wait:50,release,join,resume"
            for whom in ("all", "1")
        ],
        # From 0.33 a paused engine turns it away.
        _requests_end("complete", "rejected"),
    ),
    _scenario(
        "request-behind-update",
        "a request that is sent after a waiting update must get the new weights",
        ["hold:1&,load&,short:0&,wait:50,release"],
        _requests_end("complete"),
    ),
    _scenario(
        "calls-keep-order",
        "calls to one engine, LoRA calls, a save and cache resets must follow a waiting RPC",
        [f"hold:1&,rpc:all&,{'&,'.join(_EFFECTS)}&,wait:50,release"],
        lambda observed: observed["effects"][0] == ["note 2", *_EFFECTS.values()],
    ),
    _scenario(
        "rpc-during-shutdown",
        "a request must finish within shutdown_timeout, although SIGTERM meets an RPC",
        ["medium:0,hold:all?&,wait:50,sigterm,release"],
        _requests_end("complete"),
        era=Era(since=Change.SHUTDOWN_DRAINS),
        kills_group=True,
    ),
)
