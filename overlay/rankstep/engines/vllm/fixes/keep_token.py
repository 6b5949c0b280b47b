"""A cache reset discards a request's next token only if one is in flight.

Symptom: after a keep-mode pause that clears the cache, a request loses a token or never ends.
Cause: the reset tells the async scheduler to drop each running request's next token, taking it
for one from before the reset. A pause has let all of those land, so a new token is dropped, and
the scheduler waits for ever for the one that it still counts as on its way.
Not needed from vLLM 0.22, which counts the tokens in flight.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Order

_TOKENS = (
    "num_output_placeholders num_output_placeholders= "
    "discard_latest_async_tokens discard_latest_async_tokens="
)
_RELIED_ON = (
    Order(
        f"{DP_ENGINE}.reset_prefix_cache", "the scheduler resets the cache", "reset_prefix_cache()"
    ),
    Order(
        "v1/core/sched/scheduler.py:Scheduler.reset_prefix_cache",
        "a reset marks the next token of each running request",
        f"running {_TOKENS}",
    ),
    Order(
        "v1/core/sched/async_scheduler.py:AsyncScheduler._update_request_with_output",
        "the mark does nothing but discard one token",
        f"{_TOKENS} return",
    ),
)


def _spare_settled_requests(reset_prefix_cache: Method) -> Method:
    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> object:
        # A custom scheduler may have no such list.
        running = getattr(self.scheduler, "running", ()) if agreed(self, KEEP_TOKEN.name) else ()
        settled = [
            request
            for request in running
            if not request.num_output_placeholders and not request.discard_latest_async_tokens
        ]
        try:
            return reset_prefix_cache(self, *args, **kwargs)
        finally:
            for request in settled:
                request.discard_latest_async_tokens = False

    return wrapper


KEEP_TOKEN = by_agreement(
    Fix(
        name="keep-token",
        summary="a cache reset discards only tokens that are in flight",
        module=ENGINE_MODULE,
        wraps=(Wrap("DPEngineCoreProc", "reset_prefix_cache", _spare_settled_requests),),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(until=Change.TOKENS_COUNTED), _RELIED_ON),
        needs=(AGREE.name,),
    ),
    safe_alone=True,
)
