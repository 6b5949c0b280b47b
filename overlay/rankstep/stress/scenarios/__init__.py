"""The scenarios. One that forces a hazard has that hazard's id as its name."""

from rankstep.stress.scenarios.back_to_back import BACK_TO_BACK
from rankstep.stress.scenarios.hammer import HAMMER
from rankstep.stress.scenarios.kept_request_stalls import KEPT_REQUEST_STALLS
from rankstep.stress.scenarios.pause_rpc import PAUSE_RPC

SCENARIOS = {
    scenario.name: scenario for scenario in (PAUSE_RPC, BACK_TO_BACK, KEPT_REQUEST_STALLS, HAMMER)
}
