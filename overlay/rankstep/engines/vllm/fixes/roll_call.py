"""A front end asks its engines which fixes they have agreed on, before any other call.

Its own fixes change what it sends, and an engine without their other halves would hang.
"""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from typing import Any

from rankstep.engines.vllm.eras import CLIENT, CLIENT_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, ROLL_CALL_METHOD, planned_fixes
from rankstep.engines.vllm.fixes.coexist import weigh_rivals
from rankstep.engines.vllm.fixes.failures.news import News
from rankstep.engines.vllm.fixes.scope import has_waves, untested_feature
from rankstep.engines.vllm.ledger import LEDGER
from rankstep.engines.vllm.state import ClientState, client_state_of
from rankstep.engines.vllm.upstream import CoreClient
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import ALL, Order, Presence

_RELIED_ON = (
    Order(
        f"{CLIENT}:DPAsyncMPClient._call_utility_async",
        "a call goes to one engine with its method's name, and waits in a table",
        "utility_results client_index method UTILITY encode()",
        ALL,
    ),
    Presence(
        f"{CLIENT}:DPAsyncMPClient",
        "a front end knows its engines",
        "core_engines= engine_ranks_managed= client_index= utility_results= resources=",
    ),
)
_CLIENT_FIXES: list[Fix] = []


def after_roll_call(fix: Fix) -> Fix:
    """Register a front end's fix. It is in force once the engines confirm all that it needs."""
    _CLIENT_FIXES.append(fix)
    return fix


class RollCall:
    """A front end's first call to its engines, and the fixes that it confirmed."""

    def __init__(self, client: CoreClient) -> None:
        self.in_force: frozenset[str] = frozenset()
        # A cycle would put off the finalizer that stops the engines when the client is dropped.
        self._client: CoreClient = weakref.proxy(client)
        self._task: asyncio.Task[None] | None = None
        self._waiters = 0

    def start(self) -> None:
        if self._task is None or self._task.cancelled():
            # A client built outside an event loop comes here again with its first call.
            with contextlib.suppress(RuntimeError):
                self._task = asyncio.get_running_loop().create_task(self._call())

    async def finished(self) -> None:
        self.start()
        # Even a finished task wakes its waiters in order, so no call passes an earlier one.
        if self._task is not None and (self._waiters or not self._task.done()):
            self._waiters += 1
            try:
                await asyncio.wait([self._task])
            finally:
                self._waiters -= 1

    async def _call(self) -> None:
        with contextlib.suppress(ReferenceError):
            ask, engines = self._client._call_utility_async, self._client.core_engines
            questions = [ask(ROLL_CALL_METHOD, planned_fixes(), engine=e) for e in engines]
            del ask
            self._conclude(await asyncio.gather(*questions, return_exceptions=True))

    def _conclude(self, answers: list[Any]) -> None:
        # An unknown call fails with a bare Exception. Other errors mean a dead engine.
        answers = [[] if type(answer) is Exception else answer for answer in answers]
        if any(isinstance(answer, BaseException) for answer in answers):
            return
        ranks = dict(zip(self._client.engine_ranks_managed, answers, strict=False))
        wanted = [fix for fix in (ROLL_CALL, *_CLIENT_FIXES) if LEDGER.is_active(fix.name)]
        unconfirmed: dict[str, list[int]] = {}
        for fix in wanted:
            halves = {AGREE.name, *fix.needs} - {ROLL_CALL.name}
            halves = {name for name in halves if LEDGER.is_wanted(name) or LEDGER.is_lacking(name)}
            if lacking := [rank for rank, fixes in ranks.items() if not halves <= set(fixes)]:
                unconfirmed[fix.name] = lacking
        confirmed = {fix.name for fix in wanted if fix.name not in unconfirmed}
        self.in_force = frozenset(confirmed - {ROLL_CALL.name})
        if unconfirmed:
            names = ", ".join(map(str, sorted(set().union(*unconfirmed.values()))))
            LEDGER.leave_out(list(unconfirmed), f"what they need is not in force on rank {names}")
        LEDGER.settle(f"front end {self._client.client_index}", confirmed)


def roll_of(client: CoreClient) -> RollCall | None:
    """None for a client that stays stock."""
    state = client_state_of(client)
    return state.roll if state else None


def _start_after(init: Method) -> Method:
    def wrapper(self: CoreClient, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        if not has_waves(self.vllm_config):
            return
        if feature := untested_feature(self.vllm_config):
            active = [fix.name for fix in _CLIENT_FIXES if LEDGER.is_active(fix.name)]
            LEDGER.leave_out(active, f"{feature} is on")
        else:
            LEDGER.leave_out_each(weigh_rivals((ROLL_CALL, *_CLIENT_FIXES), type(self)).lost)
            self._rankstep = ClientState(RollCall(self), News(self.utility_results))
            self._rankstep.roll.start()

    return wrapper


def _wait_for_roll(call_utility_async: Method) -> Method:
    async def wrapper(self: CoreClient, method: str, *args: object, **kwargs: object) -> object:
        if method != ROLL_CALL_METHOD and (roll := roll_of(self)):
            await roll.finished()
        return await call_utility_async(self, method, *args, **kwargs)

    return wrapper


ROLL_CALL = Fix(
    name="roll-call",
    summary="a front end asks which fixes its engines run",
    module=CLIENT_MODULE,
    wraps=(
        Wrap("DPAsyncMPClient", "__init__", _start_after),
        Wrap("DPAsyncMPClient", "_call_utility_async", _wait_for_roll),
    ),
    relies_on=_RELIED_ON,
    judge=needed_in(Era(), _RELIED_ON),
    needs=(AGREE.name,),
)
