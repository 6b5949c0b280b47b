"""Questions about a live engine that read the same on every release."""

from __future__ import annotations

from rankstep.engines.vllm.eras import CORE, DP_ENGINE
from rankstep.engines.vllm.upstream import EngineCore

# The busy loop and its waves, on which every rule about pausing relies.
LOOP_FUNCTIONS = (
    f"{DP_ENGINE}._handle_client_request",
    f"{DP_ENGINE}._has_global_unfinished_reqs",
    f"{DP_ENGINE}._pause_complete",
    f"{DP_ENGINE}.add_request",
    f"{DP_ENGINE}.resume_scheduler",
    f"{DP_ENGINE}.run_busy_loop",
    f"{CORE}:EngineCoreProc._handle_client_request",
    f"{CORE}:EngineCoreProc._process_input_queue",
    f"{CORE}:EngineCoreProc.has_work",
    f"{CORE}:EngineCoreProc.pause_scheduler",
    "config/parallel.py:ParallelConfig.sync_dp_state",
    "v1/core/sched/scheduler.py:Scheduler.get_num_unfinished_requests",
)


def pauses_by_vote(engine: EngineCore) -> bool:
    """True from 0.21, where a pause ends in a vote and a resume in a barrier."""
    return hasattr(engine, "pending_pause")


def is_asleep(engine: EngineCore) -> bool:
    return bool(engine.model_executor.is_sleeping)


def checkpoint_phase(engine: EngineCore) -> str:
    """Upstream refuses to sleep unless RUNNING, and to wake or resume before it restores."""
    state = getattr(engine, "_checkpoint_state", None)
    return "RUNNING" if state is None else str(state.name)


def awaits_restore(engine: EngineCore) -> bool:
    return checkpoint_phase(engine) != "RUNNING" and not engine._checkpoint_state.is_restored


def runs_kept_requests(engine: EngineCore, mode: object) -> bool:
    """After keep, a wait runs the kept requests to their end, which takes every rank."""
    keeps = engine.scheduler.pause_state.name == "PAUSED_ALL"
    return mode == "wait" and keeps and not is_asleep(engine)
