"""Ranks compare their fixes at start-up, and all stay stock unless these are the same.

A rank that skips a vote or a barrier which its peer enters would hang a group that worked. So each
rank posts its fixes to the group's store while it starts, and reads the others' when it is built.
The coordinator's READY lies between and waits for all ranks, so a missing post means a rank
without rankstep: nobody waits, and every rank comes to the same answer.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from rankstep import __version__
from rankstep.fixes.vllm.eras import CORE, DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.fixes.vllm.scope import has_waves, untested_feature
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import LEDGER
from rankstep.patching.settings import Mode
from rankstep.patching.wrapping import find_displacement, find_foreign_method

_RELIED_ON = (
    f"{DP_ENGINE}._init_data_parallel",
    f"{CORE}:EngineCoreProc._handle_client_request",
    "v1/engine/coordinator.py:DPCoordinatorProc.process_input_socket",
)
# The utility call by which a front end names its fixes and learns the group's.
ROLL_CALL_METHOD = "rankstep_roll_call"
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


def agreed(engine: Any, fix: str) -> bool:
    return fix in getattr(engine, "_rankstep_agreed", ())


def planned_fixes() -> str:
    """What must be equal in all processes, whichever modules they have imported."""
    fixes = [name for name in LEDGER.entries if LEDGER.is_wanted(name)]
    return f"rankstep {__version__} with {', '.join(fixes) or 'no fix'}"


def _settle_after(init: Method) -> Method:
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        self._rankstep_offer = None
        init(self, *args, **kwargs)
        self._rankstep_front_ends = set()
        self._rankstep_agreed = frozenset(_settle(self))

    return wrapper


def _post_first(initialize_kv_caches: Method) -> Method:
    # Wrapped for its place: after the store exists and plugins have loaded, and before READY.
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Offline SPMD has no coordinator. A rank that will not settle must not post either.
        if (
            hasattr(self, "_rankstep_offer")
            and self.has_coordinator
            and has_waves(self.vllm_config)
        ):
            self._rankstep_offer = _fixes_in_force(self)
            if not untested_feature(self.vllm_config):
                # Unlike `set`, this returns only when the store has the value.
                self.dp_store.compare_set(_KEY.format(rank=self.dp_rank), "", planned_fixes())
        return initialize_kv_caches(self, *args, **kwargs)

    return wrapper


def _fixes_in_force(engine: Any) -> list[str]:
    victims = defaultdict(list)
    for fix in _ENGINE_FIXES.values():
        if LEDGER.is_active(fix.name) and (reason := _find_rival(fix, type(engine))):
            victims[reason].append(fix.name)
    for reason, names in victims.items():
        LEDGER.leave_out(names, reason)
    while orphans := [
        fix.name
        for fix in _ENGINE_FIXES.values()
        if LEDGER.is_active(fix.name) and any(map(LEDGER.is_lacking, fix.needs))
    ]:
        LEDGER.leave_out(orphans, "a fix that is needed was left out")
    return [name for name in _ENGINE_FIXES if LEDGER.is_active(name)]


def _find_rival(fix: Fix, live_class: type) -> str | None:
    # On the live class, because a subclass or Ray's copy may hide a wrapper.
    if displacement := find_displacement(fix, live_class):
        return displacement
    return None if LEDGER.mode is Mode.FORCE else find_foreign_method(fix, live_class)


def _settle(engine: Any) -> list[str]:
    offer: list[str] = engine._rankstep_offer or []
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


def _read_post(store: Any, rank: int) -> str:
    key = _KEY.format(rank=rank)
    return bytes(store.get(key)).decode() if store.check([key]) else _NO_RANKSTEP


def _answer_roll_call(handle_client_request: Method) -> Method:
    def wrapper(self: Any, request_type: Any, request: Any) -> Any:
        if request_type.name == "UTILITY":
            front_end, _, method, args = request
            calls_roll = method == ROLL_CALL_METHOD
            _check_front_end(self, front_end, args[0] if calls_roll else _NO_RANKSTEP)
            if calls_roll:
                fixes = sorted(getattr(self, "_rankstep_agreed", ()))
                setattr(self, ROLL_CALL_METHOD, lambda _: fixes)
        return handle_client_request(self, request_type, request)

    return wrapper


def _check_front_end(engine: Any, front_end: int, its_fixes: str) -> None:
    """A front end's first call is the roll call. The ranks' rules are safe whatever it runs."""
    if agreed(engine, AGREE.name) and front_end not in engine._rankstep_front_ends:
        engine._rankstep_front_ends.add(front_end)
        if its_fixes != planned_fixes() and not untested_feature(engine.vllm_config):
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
            Wrap("DPEngineCoreProc", "_handle_client_request", _answer_roll_call),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
    ),
    safe_alone=True,
)
