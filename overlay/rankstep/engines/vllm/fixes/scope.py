"""The deployments whose pause protocol the fixes change."""

from __future__ import annotations

from rankstep.engines.vllm.upstream import VllmConfig

# Both move pause and wave state between ranks by means of their own, and neither has been run.
_UNTESTED_FEATURES = {
    "enable_elastic_ep": "elastic EP",
    "enable_fault_tolerance": "fault tolerance",
}
# The methods that run only under them.
UNTESTED_METHODS = "^_?eep_|elastic_ep"


def has_waves(vllm_config: VllmConfig) -> bool:
    """The ranks of a dense model are independent, so there is nothing to fix."""
    return bool(vllm_config.model_config.is_moe)


def untested_feature(vllm_config: VllmConfig) -> str | None:
    parallel = vllm_config.parallel_config
    return next(
        (name for key, name in _UNTESTED_FEATURES.items() if getattr(parallel, key, 0)), None
    )
