"""A call to a group that cannot serve fails at once, and every call's error names a rank.

Symptom: a call waits for ever behind a failed one, or its error does not say who failed and why.
Cause: a front end hears only that an engine has ended, and never the cause.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

import asyncio
import re
import sys
import weakref

from rankstep.engines.vllm.eras import CLIENT_MODULE, needed_in
from rankstep.engines.vllm.fixes.failures.board import LOST_PEER
from rankstep.engines.vllm.fixes.failures.trainer import JOIN, RECEIVE
from rankstep.engines.vllm.fixes.report_death import REPORT_DEATH
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL, after_roll_call, roll_of
from rankstep.engines.vllm.fixes.share_failures import SHARE_FAILURES
from rankstep.engines.vllm.fixes.turns.messages import kind_of
from rankstep.engines.vllm.upstream import CoreClient
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap

_RELIED_ON = REPORT_DEATH.relies_on
_MARK = "rankstep: "
# For the lookouts to say which process a lost connection led to.
_NEWS_SECONDS = 2.0
_LOST_WORKER = re.compile("failed: (cancelled|Executor failed)")


def is_in_force(client: CoreClient, fix: Fix) -> bool:
    return bool((roll := roll_of(client)) and fix.name in roll.in_force)


def error_of_trouble(client: CoreClient, *, for_calls: bool = False) -> Exception | None:
    if not (cause := _first_cause(client, client._rankstep.news.trouble(for_calls=for_calls))):
        return None
    # The one type that /health turns into 503, and that a request raises as it is.
    error: Exception = sys.modules[CLIENT_MODULE].EngineDeadError()
    error.args = (_MARK + cause,)
    return error


def explain(client: CoreClient, error: BaseException) -> None:
    """Adds the cause to upstream's error for a dead engine."""
    if not isinstance(error, sys.modules[CLIENT_MODULE].EngineDeadError) or _MARK in str(error):
        return
    if cause := _first_cause(client, client._rankstep.news.trouble(for_calls=True)):
        error.args = (f"{error} {_MARK}{cause}",)


def _first_cause(client: CoreClient, told: str) -> str:
    """An engine that is killed tells no one, and its peers see only a lost connection."""
    manager = getattr(client.resources, "engine_manager", None)
    processes = getattr(manager, "processes", ()) if told or client.resources.engine_dead else ()
    killed = [each.name for each in processes if each.exitcode not in (None, 0, 1, -15)]
    # From 0.20 upstream notes the first to have ended. It kills those that are stuck, too.
    first = getattr(manager, "failed_proc_name", None)
    if first in killed or not told or LOST_PEER.search(told):
        name = first if first in killed or (first and not told) else next(iter(killed), "")
        if rank := re.sub(r"\D", "", name or ""):
            return f"the engine of rank {rank} has died"
    return told


def _fail_waiting_calls(client: CoreClient) -> None:
    if error := error_of_trouble(client, for_calls=True):
        for answer in client._rankstep.news.waiting_calls():
            answer.set_exception(error)


def _unless_in_trouble(call_utility_async: Method) -> Method:
    async def wrapper(self: CoreClient, *args: object, **kwargs: object) -> object:
        # Not sent, so that it cannot run later, when its caller has given up on it.
        if is_in_force(self, NAME_FAILURES) and (error := error_of_trouble(self, for_calls=True)):
            raise error
        return await call_utility_async(self, *args, **kwargs)

    return wrapper


def _name_rank(call_one_engine: Method) -> Method:
    async def wrapper(self: CoreClient, method: str, *args: object, engine: bytes) -> object:
        if not is_in_force(self, NAME_FAILURES):
            return await call_one_engine(self, method, *args, engine=engine)
        news, client = self._rankstep.news, weakref.ref(self)
        news.listeners[NAME_FAILURES.name] = lambda: (
            _fail_waiting_calls(c) if (c := client()) else None
        )
        try:
            return await call_one_engine(self, method, *args, engine=engine)
        except Exception as error:
            explain(self, error)
            # Its peers refuse their calls when upstream ends them for one that has died.
            if type(error) is Exception and (cause := error_of_trouble(self, for_calls=True)):
                raise cause from error
            if type(error) is not Exception or not kind_of(method):
                raise
            where = f"on rank {int.from_bytes(engine, 'little')}"
            if LOST_PEER.search(str(error)) or _LOST_WORKER.search(str(error)):
                await asyncio.sleep(_NEWS_SECONDS)
                if cause := error_of_trouble(self, for_calls=True):
                    raise cause from error
                if args and args[0] in (JOIN, RECEIVE):
                    where += f"; the trainer has left during {args[0]}"
            error.args = (f"{error} [{where}]",)
            raise

    return wrapper


NAME_FAILURES = after_roll_call(
    Fix(
        name="name-failures",
        summary="a call fails when the group cannot serve, and its error names the rank",
        module=CLIENT_MODULE,
        wraps=(
            Wrap("DPAsyncMPClient", "_call_utility_async", _name_rank),
            Wrap("DPAsyncMPClient", "call_utility_async", _unless_in_trouble),
            Wrap("DPLBAsyncMPClient", "call_utility_async", _unless_in_trouble),
            Wrap("DPLBAsyncMPClient", "call_utility_all_async", _unless_in_trouble, optional=True),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(ROLL_CALL.name, SHARE_FAILURES.name),
        skipped_with_needs=True,
    )
)
