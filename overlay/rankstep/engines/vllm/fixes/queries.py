"""Questions about a live engine that read the same on every release."""

from __future__ import annotations

from rankstep.engines.vllm.upstream import EngineCore


def pauses_by_vote(engine: EngineCore) -> bool:
    """True from 0.21, where a pause ends in a vote and a resume in a barrier."""
    return hasattr(engine, "pending_pause")


def is_asleep(engine: EngineCore) -> bool:
    return bool(engine.model_executor.is_sleeping)


def is_shutting_down(engine: EngineCore) -> bool:
    state = getattr(engine, "shutdown_state", None)
    return state is not None and state.name != "RUNNING"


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
