"""Ranks compare their fixes at start-up, and all stay stock unless these are the same.

A rank that skips a vote or a barrier which its peer enters would hang a group that worked. So each
rank posts its fixes to the group's store while it starts, and reads the others' when it is built.
The coordinator's READY lies between and waits for all ranks, so a missing post means a rank
without rankstep: nobody waits, and every rank comes to the same answer.
"""

from __future__ import annotations

import functools
from enum import Enum

from rankstep.engines.vllm.eras import COORDINATOR, DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.coexist import describe_overruling, weigh_rivals
from rankstep.engines.vllm.fixes.loop import DISPATCH
from rankstep.engines.vllm.fixes.revision import REVISION
from rankstep.engines.vllm.fixes.scope import has_waves, untested_feature
from rankstep.engines.vllm.ledger import LEDGER
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore, Payload, TCPStore
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import say
from rankstep.patching.reliance import Order

_RELIED_ON = (
    DISPATCH,
    Order(
        f"{DP_ENGINE}.__init__",
        "a rank has the group's store before its caches, and then waits for READY",
        "has_coordinator= dp_rank= dp_group= dp_store= _initialize_kv_caches() wait()",
    ),
    Order(
        COORDINATOR,
        "the coordinator says READY when it has heard from every engine",
        "engines READY recv()",
    ),
)
_ANY_ROLL_CALL = "rankstep_roll_call"
# The utility call by which a front end names its fixes and learns the group's. An engine of
# another revision does not know it, so the front end then stays stock.
ROLL_CALL_METHOD = f"{_ANY_ROLL_CALL}_{REVISION}"
_NO_RANKSTEP = "no rankstep, or has it off"
_KEY = "rankstep/fixes/{rank}"
_ENGINE_FIXES: dict[str, Fix] = {}
_SAFE_ALONE: set[str] = set()


def by_agreement(fix: Fix, *, safe_alone: bool = False) -> Fix:
    """Register an engine's fix. One that is `safe_alone` also applies beside untested features."""
    _ENGINE_FIXES[fix.name] = fix
    if safe_alone:
        _SAFE_ALONE.add(fix.name)
    return fix


def agreed(engine: EngineCore, fix: str) -> bool:
    return fix in state_of(engine).agreed


def planned_fixes() -> str:
    """What must be equal in all processes, whichever modules they have imported."""
    fixes = [name for name in LEDGER.entries if LEDGER.is_wanted(name)]
    vouched = f" by the receipt {LEDGER.receipt}" * bool(LEDGER.receipt)
    return f"rankstep protocol {REVISION} with {', '.join(fixes) or 'no fix'}{vouched}"


def _settle_after(init: Method) -> Method:
    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> None:
        state = state_of(self)
        # Front ends cannot know of the engine's rivals, so they are held to the plan as it is now.
        state.plan = planned_fixes()
        init(self, *args, **kwargs)
        if _is_in_group(self):
            state.agreed = frozenset(_settle(self))
            LEDGER.settle(f"rank {self.dp_rank}", state.agreed)
            if _overrules(self):
                say(describe_overruling(state.overruled))
        # On the instance, where no other project's patch of the class can hide it.
        self.collective_rpc = _add_outcome_for_workers(self.collective_rpc)
        self._handle_client_request = _answer_roll_call(self, self._handle_client_request)

    return wrapper


def _is_in_group(engine: EngineCore) -> bool:
    # Offline SPMD has no coordinator.
    return bool(engine.has_coordinator) and has_waves(engine.vllm_config)


def _post_first(initialize_kv_caches: Method) -> Method:
    # Wrapped for its place: after the store exists and plugins have loaded, and before READY.
    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> object:
        if _is_in_group(self):
            state = state_of(self)
            state.offer = _make_offer(self)
            # A rank that will not settle must not post either.
            if state.plan is not None and not untested_feature(self.vllm_config):
                # Unlike `set`, this returns only when the store has the value.
                self.dp_store.compare_set(_KEY.format(rank=self.dp_rank), "", planned_fixes())
        return initialize_kv_caches(self, *args, **kwargs)

    return wrapper


def _make_offer(engine: EngineCore) -> list[str]:
    tested = not untested_feature(engine.vllm_config)
    # On the live class, because a subclass or Ray's copy may hide a wrapper.
    outcome = weigh_rivals(_ENGINE_FIXES.values(), type(engine), may_overrule=tested)
    LEDGER.leave_out_each(outcome.lost)
    state_of(engine).overruled = outcome.overruled
    for rival in outcome.overruled:
        rival.bypass(when=_overrules)
    return [name for name in _ENGINE_FIXES if LEDGER.is_active(name)]


def _overrules(engine: EngineCore) -> bool:
    """Ranks that fail to agree keep the other project's cure."""
    return agreed(engine, AGREE.name) and bool(state_of(engine).overruled)


def _settle(engine: EngineCore) -> list[str]:
    offer = state_of(engine).offer
    if offer is None:
        # A patch has hidden the wrapper that posts. This names it.
        _make_offer(engine)
    if not offer:
        return []
    if feature := untested_feature(engine.vllm_config):
        LEDGER.leave_out([name for name in offer if name not in _SAFE_ALONE], f"{feature} is on")
        return [name for name in offer if name in _SAFE_ALONE]
    posts = [_read_post(engine.dp_store, rank) for rank in range(engine.dp_group.size())]
    own = posts[engine.dp_rank]
    if odd := [f"rank {rank} runs {post}" for rank, post in enumerate(posts) if post != own]:
        LEDGER.leave_out(offer, f"all ranks stay stock, because {'; '.join(odd[:4])}")
        return []
    return offer


def _read_post(store: TCPStore, rank: int) -> str:
    key = _KEY.format(rank=rank)
    return bytes(store.get(key)).decode() if store.check([key]) else _NO_RANKSTEP


def _answer_roll_call(engine: EngineCore, handle_client_request: Method) -> Method:
    fixes = sorted(state_of(engine).agreed)
    setattr(engine, ROLL_CALL_METHOD, lambda _: fixes)

    @functools.wraps(handle_client_request)
    def wrapper(request_type: Enum, request: Payload) -> object:
        if request_type.name == "UTILITY":
            front_end, _, method, args = request
            calls_roll = method.startswith(_ANY_ROLL_CALL)
            _check_front_end(engine, front_end, args[0] if calls_roll else _NO_RANKSTEP)
        return handle_client_request(request_type, request)

    return wrapper


def _add_outcome_for_workers(collective_rpc: Method) -> Method:
    """Over HTTP, `stress` can question only workers, which do not know what was agreed."""

    @functools.wraps(collective_rpc)
    def wrapper(method: object, *args: object, **kwargs: object) -> object:
        if method == "rankstep_introduce":
            outcome = {"in_force": LEDGER.in_force, "left_out": LEDGER.gaps()}
            return collective_rpc(method, None, (outcome,))
        return collective_rpc(method, *args, **kwargs)

    return wrapper


def _check_front_end(engine: EngineCore, front_end: int, its_fixes: str) -> None:
    """A front end's first call is the roll call. The ranks' rules are safe whatever it runs."""
    state = state_of(engine)
    if AGREE.name in state.agreed and front_end not in state.checked_front_ends:
        state.checked_front_ends.add(front_end)
        if its_fixes == state.plan:
            state.listening_front_ends.add(front_end)
        elif not untested_feature(engine.vllm_config):
            LEDGER.report_gap(
                f"front end {front_end} runs {its_fixes}, unlike rank {engine.dp_rank}; "
                "its calls and requests can still hang the group"
            )


AGREE = by_agreement(
    Fix(
        name="agree",
        summary="ranks compare their fixes at start-up",
        module=ENGINE_MODULE,
        wraps=(
            Wrap("DPEngineCoreProc", "__init__", _settle_after),
            Wrap("DPEngineCoreProc", "_initialize_kv_caches", _post_first),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
    ),
    safe_alone=True,
)
