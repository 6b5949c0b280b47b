"""The scenarios. One that forces a hazard has that hazard's id as its name."""

from rankstep.stress.vllm.scenarios.abort_races_wave import ABORT_RACES_WAVE
from rankstep.stress.vllm.scenarios.abort_while_paused import ABORT_WHILE_PAUSED
from rankstep.stress.vllm.scenarios.as_on_stock import AS_ON_STOCK
from rankstep.stress.vllm.scenarios.back_to_back import BACK_TO_BACK
from rankstep.stress.vllm.scenarios.bench import BENCH
from rankstep.stress.vllm.scenarios.deaths import DEATHS
from rankstep.stress.vllm.scenarios.differential import DIFFERENTIAL, DIFFERENTIAL_SHUTDOWN
from rankstep.stress.vllm.scenarios.duplicate_resume import DUPLICATE_RESUME
from rankstep.stress.vllm.scenarios.explore import EXPLORE
from rankstep.stress.vllm.scenarios.forward_while_asleep import FORWARD_WHILE_ASLEEP
from rankstep.stress.vllm.scenarios.forward_while_paused import FORWARD_WHILE_PAUSED
from rankstep.stress.vllm.scenarios.frameworks import FRAMEWORKS
from rankstep.stress.vllm.scenarios.hammer import HAMMER
from rankstep.stress.vllm.scenarios.kept_request_stalls import KEPT_REQUEST_STALLS
from rankstep.stress.vllm.scenarios.memory_calls import MEMORY_CALLS
from rankstep.stress.vllm.scenarios.overlapping_pause import (
    OVERLAPPING_PAUSE,
    RESUME_OVERLAPS_PAUSE,
)
from rankstep.stress.vllm.scenarios.pause_before_device_idle import PAUSE_BEFORE_DEVICE_IDLE
from rankstep.stress.vllm.scenarios.pause_rpc import PAUSE_RPC
from rankstep.stress.vllm.scenarios.request_races_resume import REQUEST_RACES_RESUME
from rankstep.stress.vllm.scenarios.retries import RETRIES
from rankstep.stress.vllm.scenarios.rpc_order import RPC_ORDER
from rankstep.stress.vllm.scenarios.separate_servers import (
    FROZEN_STORE,
    INDEPENDENT_UPDATE,
    ONE_BY_ONE,
    RETRIED_PAUSE,
)
from rankstep.stress.vllm.scenarios.stuck_drain import STUCK_DRAIN
from rankstep.stress.vllm.scenarios.unpaused_rpc import UNPAUSED_RPC
from rankstep.stress.vllm.scenarios.worker_replies import HIDDEN_WORKER_ERROR, STALE_REPLY

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        PAUSE_RPC,
        BACK_TO_BACK,
        KEPT_REQUEST_STALLS,
        ABORT_RACES_WAVE,
        ABORT_WHILE_PAUSED,
        REQUEST_RACES_RESUME,
        STUCK_DRAIN,
        DUPLICATE_RESUME,
        OVERLAPPING_PAUSE,
        RESUME_OVERLAPS_PAUSE,
        FORWARD_WHILE_PAUSED,
        UNPAUSED_RPC,
        FORWARD_WHILE_ASLEEP,
        PAUSE_BEFORE_DEVICE_IDLE,
        MEMORY_CALLS,
        HAMMER,
        RETRIES,
        EXPLORE,
        STALE_REPLY,
        HIDDEN_WORKER_ERROR,
        INDEPENDENT_UPDATE,
        RETRIED_PAUSE,
        ONE_BY_ONE,
        RPC_ORDER,
        FROZEN_STORE,
        *FRAMEWORKS,
        *AS_ON_STOCK,
        *DEATHS,
    )
}
# With those that compare arms, and so are no part of `--all`.
RUNNABLE = SCENARIOS | {s.name: s for s in (BENCH, DIFFERENTIAL, DIFFERENTIAL_SHUTDOWN)}
