"""The deployments whose pause protocol the fixes change."""

from __future__ import annotations

from typing import Any

from rankstep.patching.ledger import LEDGER

# Both move pause and wave state between ranks by means of their own, and neither has been run.
_UNTESTED_FEATURES = {
    "enable_elastic_ep": "elastic EP",
    "enable_fault_tolerance": "fault tolerance",
}


def covers(fix: str, vllm_config: Any) -> bool:
    """Dense models have no waves, so nothing to fix."""
    if not vllm_config.model_config.is_moe:
        return False
    for option, feature in _UNTESTED_FEATURES.items():
        if getattr(vllm_config.parallel_config, option, False):
            LEDGER.leave_out(fix, f"{feature} is on")
            return False
    return True


def covers_engine(fix: str, engine: Any) -> bool:
    """Offline SPMD has no coordinator, and stays stock."""
    return bool(engine.has_coordinator) and covers(fix, engine.vllm_config)
