"""Where the two wave fixes apply: the code they lean on, and the deployments they cover."""

from __future__ import annotations

from typing import Any

from rankstep.fixes.vllm.known_shapes import needed_if_known
from rankstep.patching.fix import Finding, Need
from rankstep.patching.ledger import LEDGER
from rankstep.patching.shapes import Source

_CORE = "v1/engine/core.py"
_CLIENT = "v1/engine/core_client.py"
_HANDLE_REQUEST = f"{_CORE}:DPEngineCoreProc._handle_client_request"
RELIED_ON = (
    _HANDLE_REQUEST,
    f"{_CORE}:DPEngineCoreProc._has_global_unfinished_reqs",
    f"{_CORE}:DPEngineCoreProc.add_request",
    f"{_CORE}:DPEngineCoreProc.resume_scheduler",
    f"{_CORE}:DPEngineCoreProc.run_busy_loop",
    f"{_CORE}:EngineCoreProc._handle_client_request",
    f"{_CORE}:EngineCoreProc._process_input_queue",
    f"{_CORE}:EngineCoreProc.has_work",
    f"{_CORE}:EngineCoreProc.pause_scheduler",
    f"{_CLIENT}:AsyncMPClient._call_utility_async",
    f"{_CLIENT}:AsyncMPClient._ensure_output_queue_task",
    f"{_CLIENT}:DPAsyncMPClient.__init__",
    f"{_CLIENT}:DPAsyncMPClient.add_request_async",
    "v1/engine/coordinator.py:DPCoordinatorProc.process_input_socket",
    "v1/core/sched/scheduler.py:Scheduler.get_num_unfinished_requests",
)


def judge(source: Source) -> Finding:
    if finding := judge_pause_support(source):
        return finding
    if "ignore_start_dp_wave" in source.attributes_used(_HANDLE_REQUEST):
        return Finding(Need.FIXED_UPSTREAM, "this vLLM pauses by a vote of all ranks")
    return needed_if_known(source, RELIED_ON, "this vLLM can wake some ranks without the others")


def judge_pause_support(source: Source) -> Finding | None:
    """A finding for a vLLM from before the engines did the pausing, or else None."""
    engine = f"{_CORE}:EngineCoreProc"
    if source.defines(f"{engine}.pause_scheduler") or not source.defines(engine):
        return None
    front_end_pause = "v1/engine/async_llm.py:AsyncLLM.pause_generation"
    if not source.defines(front_end_pause):
        return Finding(Need.NOT_APPLICABLE, "this vLLM cannot pause")
    if "_pause_cond" in source.attributes_used(front_end_pause):
        return Finding(Need.UNSUPPORTED, "this vLLM pauses in the front end; upgrade to 0.17+")
    return None


def covers(fix: str, vllm_config: Any) -> bool:
    """Dense models have no waves. Elastic EP moves wave state between ranks, and is untested."""
    if not vllm_config.model_config.is_moe:
        return False
    if vllm_config.parallel_config.enable_elastic_ep:
        LEDGER.leave_out(fix, "elastic EP is on")
        return False
    return True
