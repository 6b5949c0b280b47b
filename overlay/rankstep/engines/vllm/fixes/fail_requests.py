"""Requests and health checks fail, with the cause, for as long as the group cannot serve.

Symptom: /health says 200, and requests wait for ever.
Cause: both go only by whether the engines' processes live.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

import weakref

from rankstep.engines.vllm.eras import needed_in
from rankstep.engines.vllm.fixes.name_failures import error_of_trouble, explain, is_in_force
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL, after_roll_call, roll_of
from rankstep.engines.vllm.fixes.share_failures import SHARE_FAILURES
from rankstep.engines.vllm.upstream import AsyncLLM
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Presence

_RELIED_ON = (
    Presence(
        "v1/engine/async_llm.py:AsyncLLM",
        "a front end can fail all of its requests, and is asked about its health",
        "engine_core= output_processor= propagate_error() add_request check_health",
    ),
)


def _then_listen(init: Method) -> Method:
    def wrapper(self: AsyncLLM, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        if not roll_of(self.engine_core):
            return
        # A cycle would put off the finalizer that stops the engines.
        client, processor = weakref.ref(self.engine_core), weakref.ref(self.output_processor)
        propagate_error = type(self.output_processor).propagate_error

        def explain_and_propagate(error: Exception) -> None:
            if (alive := client()) and is_in_force(alive, FAIL_REQUESTS):
                explain(alive, error)
            propagate_error(processor(), error)

        def fail_all() -> None:
            if (alive := client()) and processor() and is_in_force(alive, FAIL_REQUESTS):
                propagate_error(processor(), error_of_trouble(alive))

        self.output_processor.propagate_error = explain_and_propagate
        self.engine_core._rankstep.news.listeners[FAIL_REQUESTS.name] = fail_all

    return wrapper


def _unless_in_trouble(method: Method) -> Method:
    async def wrapper(self: AsyncLLM, *args: object, **kwargs: object) -> object:
        client = self.engine_core
        if not is_in_force(client, FAIL_REQUESTS):
            return await method(self, *args, **kwargs)
        if error := error_of_trouble(client):
            raise error
        try:
            result = await method(self, *args, **kwargs)
        except Exception as failure:
            explain(client, failure)
            raise
        # The news may have come while the request was being prepared.
        if error := error_of_trouble(client):
            raise error
        return result

    return wrapper


FAIL_REQUESTS = after_roll_call(
    Fix(
        name="fail-requests",
        summary="requests and /health fail while the group cannot serve",
        module="vllm.v1.engine.async_llm",
        wraps=(
            Wrap("AsyncLLM", "__init__", _then_listen),
            Wrap("AsyncLLM", "add_request", _unless_in_trouble),
            Wrap("AsyncLLM", "check_health", _unless_in_trouble),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(ROLL_CALL.name, SHARE_FAILURES.name),
        skipped_with_needs=True,
    )
)
