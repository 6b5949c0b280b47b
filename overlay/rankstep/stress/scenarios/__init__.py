"""The scenarios. One that forces a hazard has that hazard's id as its name."""

from rankstep.stress.scenarios.abort_while_paused import ABORT_WHILE_PAUSED
from rankstep.stress.scenarios.back_to_back import BACK_TO_BACK
from rankstep.stress.scenarios.duplicate_resume import DUPLICATE_RESUME
from rankstep.stress.scenarios.forward_while_paused import FORWARD_WHILE_PAUSED
from rankstep.stress.scenarios.hammer import HAMMER
from rankstep.stress.scenarios.kept_request_stalls import KEPT_REQUEST_STALLS
from rankstep.stress.scenarios.overlapping_pause import OVERLAPPING_PAUSE
from rankstep.stress.scenarios.pause_rpc import PAUSE_RPC
from rankstep.stress.scenarios.retries import RETRIES
from rankstep.stress.scenarios.sleep_loop import SLEEP_LOOP
from rankstep.stress.scenarios.stuck_drain import STUCK_DRAIN

SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        PAUSE_RPC,
        BACK_TO_BACK,
        KEPT_REQUEST_STALLS,
        ABORT_WHILE_PAUSED,
        STUCK_DRAIN,
        DUPLICATE_RESUME,
        OVERLAPPING_PAUSE,
        FORWARD_WHILE_PAUSED,
        SLEEP_LOOP,
        HAMMER,
        RETRIES,
    )
}
