"""The calls that a plan can make: all that vLLM's `AsyncLLM` and its client offer."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from rankstep.stress.vllm.differential.steps import MarkedStep
from rankstep.stress.vllm.group import Group

# Of the history, whose checker knows these by name.
NAMES = {
    "pause": "pause_generation",
    "sleep": "sleep",
    "wake": "wake_up",
    "resume": "resume_generation",
    "load": "collective_rpc",
    "update": "collective_rpc",
}
_LORA = 1


def call_for(group: Group, step: MarkedStep, number: int, latch: str) -> Awaitable[Any]:
    """`number` tells this step's effect from another's. One that a release lacks just fails."""
    llm, client, word = group.llm, group.llm.engine_core, str(number)
    mode, _, clear = step.argument.partition("+")

    def rpc(method: str, *args: str) -> Awaitable[Any]:
        if step.argument in ("", "all"):
            return group.servers[0].rpc(method, *args)
        return group.ask(int(step.argument) % group.dp, "collective_rpc", method, None, args)

    calls: dict[str, Callable[[], Awaitable[Any]]] = {
        "pause": lambda: llm.pause_generation(mode=mode, clear_cache=bool(clear)),
        "sleep": lambda: llm.sleep(1, mode),
        "wake": lambda: llm.wake_up(None if mode == "all" else [mode]),
        "resume": llm.resume_generation,
        "ask:paused": llm.is_paused,
        "ask:sleeping": llm.is_sleeping,
        "ask:ready": lambda: group.ask(0, "is_inference_ready"),
        "ask:loras": llm.list_loras,
        "ask:version": lambda: client.get_weight_version_async(),
        "reset:prefix": llm.reset_prefix_cache,
        "reset:mm": llm.reset_mm_cache,
        "reset:encoder": llm.reset_encoder_cache,
        "lora:add": lambda: llm.add_lora(_lora_request()),
        "lora:remove": lambda: llm.remove_lora(_LORA),
        "lora:pin": lambda: llm.pin_lora(_LORA),
        "save": lambda: client.save_sharded_state_async(word),
        "version": lambda: client.set_weight_version_async(word),
        "profile": lambda: client.profile_async(False),
        "dummy": client.execute_dummy_batch_async,
        "barrier": lambda: client.call_utility_async("barrier"),
        "rpc": lambda: rpc("note", word),
        "poll": lambda: rpc("echo", word),
        "fail": lambda: rpc("fail", word),
        "hold": lambda: rpc("echo", word, "", latch),
        "load": lambda: rpc("load_version_alone", word),
        "update": lambda: rpc("load_version", word),
        "send": lambda: rpc("send_from_first", word),
        "receive": lambda: rpc("receive_on_last"),
    }
    return (calls.get(step.verb) or calls[f"{step.verb}:{step.argument}"])()


def _lora_request() -> Any:
    from vllm.lora.request import LoRARequest

    return LoRARequest("adapter", _LORA, "nowhere")
