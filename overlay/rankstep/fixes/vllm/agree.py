"""Ranks compare their fixes at start-up, for those that are safe only if every rank has them.

A rank that skips a vote or a barrier which its peer enters would hang a group that worked. So each
rank posts its fixes to the group's store while it starts, and reads the others' when its loop
begins. The coordinator's READY lies between and waits for all ranks, so a missing post means a
rank without rankstep: nobody waits, and every rank comes to the same answer.
"""

from __future__ import annotations

from typing import Any

from rankstep.fixes.vllm.eras import CORE, DP_ENGINE, needed_in
from rankstep.fixes.vllm.scope import covers_engine
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import LEDGER
from rankstep.patching.wrapping import find_displacement

_RELIED_ON = (
    f"{DP_ENGINE}._init_data_parallel",
    "v1/engine/coordinator.py:DPCoordinatorProc.process_input_socket",
)
_KEY = "rankstep/fixes/{rank}"
_UNANIMOUS_FIXES: list[Fix] = []


def only_if_unanimous(fix: Fix) -> Fix:
    _UNANIMOUS_FIXES.append(fix)
    return fix


def agreed(engine: Any, fix: str) -> bool:
    # Also settled here, in case another project has replaced the loop.
    return fix in _settle(engine)


def _post_first(initialize_kv_caches: Method) -> Method:
    # Wrapped for its place: after the store exists and plugins have loaded, and before READY.
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        self._rankstep_posted = [fix.name for fix in _UNANIMOUS_FIXES if _in_force(fix, self)]
        if self._rankstep_posted:
            # Unlike `set`, this returns only when the store has the value.
            key = _KEY.format(rank=self.dp_rank)
            self.dp_store.compare_set(key, "", ",".join(self._rankstep_posted))
        return initialize_kv_caches(self, *args, **kwargs)

    return wrapper


def _settle_first(run_busy_loop: Method) -> Method:
    def wrapper(self: Any) -> Any:
        _settle(self)
        return run_busy_loop(self)

    return wrapper


def _in_force(fix: Fix, engine: Any) -> bool:
    if not (LEDGER.is_active(fix.name) and covers_engine(fix.name, engine)):
        return False
    # On the live class, because a subclass or Ray's copy may hide a wrapper.
    if displacement := find_displacement(fix, type(engine)):
        LEDGER.leave_out(fix.name, displacement)
    return not displacement


def _settle(engine: Any) -> list[str]:
    if not hasattr(engine, "_rankstep_agreed"):
        posted = getattr(engine, "_rankstep_posted", [])
        posts = [_read_post(engine.dp_store, rank) for rank in range(engine.dp_size) if posted]
        engine._rankstep_agreed = [fix for fix in posted if all(fix in post for post in posts)]
        for fix in posted:
            if lacking := [str(rank) for rank, post in enumerate(posts) if fix not in post]:
                LEDGER.leave_out(fix, f"it is not active on rank {', '.join(lacking)}")
    return list(engine._rankstep_agreed)


def _read_post(store: Any, rank: int) -> list[str]:
    key = _KEY.format(rank=rank)
    return bytes(store.get(key)).decode().split(",") if store.check([key]) else []


AGREE = Fix(
    name="agree",
    summary="ranks compare their fixes at start-up",
    module="vllm.v1.engine.core",
    wraps=(
        Wrap("DPEngineCoreProc", "_initialize_kv_caches", _post_first),
        Wrap("DPEngineCoreProc", "run_busy_loop", _settle_first),
    ),
    relies_on=_RELIED_ON,
    judge=needed_in(Era(since=Change.PAUSE_BY_VOTE), _RELIED_ON),
)

# The two-phase pause, on which both of its fixes rely.
VOTE_FUNCTIONS = (
    *_RELIED_ON,
    f"{DP_ENGINE}._handle_client_request",
    f"{DP_ENGINE}._has_global_unfinished_reqs",
    f"{DP_ENGINE}._pause_complete",
    f"{DP_ENGINE}.resume_scheduler",
    f"{DP_ENGINE}.run_busy_loop",
    f"{CORE}:EngineCoreProc._process_input_queue",
    f"{CORE}:EngineCoreProc.has_work",
    f"{CORE}:EngineCoreProc.pause_scheduler",
    "config/parallel.py:ParallelConfig.sync_dp_state",
    "v1/core/sched/scheduler.py:Scheduler.get_num_unfinished_requests",
)
