"""What every rule about pausing needs of the engine's loop and its waves."""

from __future__ import annotations

from rankstep.engines.vllm.eras import DP_ENGINE
from rankstep.engines.vllm.fixes.scope import UNTESTED_METHODS
from rankstep.patching.reliance import ALL, Count, Order, Presence

_WAVE = "engines_running= engines_running current_wave= current_wave"
_VOTE = "pending_pause= pending_pause ignore_start_dp_wave= ignore_start_dp_wave"
_COLLECTIVES = "has_unfinished_dp() sync_dp_state() barrier() all_reduce()"
_STATES = "UNPAUSED PAUSED_NEW PAUSED_ALL"

DISPATCH = Order(
    f"{DP_ENGINE}._handle_client_request",
    "a utility call has four parts, and names a method of the engine",
    "request UTILITY getattr() _invoke_utility_method() UtilityOutput() add_request() "
    "abort_requests()",
    ALL,
)
PAUSE = Order(
    f"{DP_ENGINE}.pause_scheduler",
    "a pause stops the scheduler, and ends at once or in a callback of the idle engine",
    f"{_STATES} abort keep set_pause_state() finish_requests() _pause_complete() has_work() "
    "_idle_state_callbacks append() set_result() return",
    2,
)
SLEEP = Order(
    f"{DP_ENGINE}.sleep",
    "a sleep releases the memory when its pause is over",
    "level pause_scheduler() add_done_callback() sleep() return raise",
    2,
)
IDLE_CALLBACKS = Order(
    f"{DP_ENGINE}._notify_idle_state_callbacks",
    "every callback of the idle engine is run",
    "_idle_state_callbacks pop() return break continue",
    ALL,
)
LOOP = (
    DISPATCH,
    PAUSE,
    Order(
        f"{DP_ENGINE}.run_busy_loop",
        "each turn reads the input, runs one forward and then votes",
        "_process_input_queue() _process_engine_step() has_unfinished_requests() "
        f"execute_dummy_batch() _has_global_unfinished_reqs() {_WAVE} step_counter= "
        "resume_scheduler() continue break return",
    ),
    Order(
        f"{DP_ENGINE}._has_global_unfinished_reqs",
        "each step is counted, and only a vote ends a wave or a pause",
        f"local_unfinished step_counter= {_VOTE} {_COLLECTIVES} return",
        ALL,
    ),
    Order(
        "config/parallel.py:ParallelConfig.sync_dp_state",
        "the ranks step until all of them want to pause",
        "has_unfinished pending_pause item() size() 0 1 return",
    ),
    Order(
        f"{DP_ENGINE}._pause_complete",
        "a pause asks for a vote",
        f"{_WAVE} {_VOTE} has_work() return",
        ALL,
    ),
    Order(
        f"{DP_ENGINE}.resume_scheduler",
        "a resume meets the peers only in its barrier",
        f"{_STATES} set_pause_state() {_WAVE} {_VOTE} {_COLLECTIVES} reject_new_requests= "
        "return raise",
        ALL,
    ),
    Order(
        f"{DP_ENGINE}._handle_client_request",
        "a wake-up starts the rank, and a request goes to add_request",
        f"START_DP_WAVE ADD ABORT add_request() abort_requests() {_WAVE} {_VOTE} return",
    ),
    Order(
        f"{DP_ENGINE}.add_request",
        "a request may bring a later wave",
        "current_wave= request_wave",
        ALL,
    ),
    Order(
        f"{DP_ENGINE}._process_input_queue",
        "an idle engine runs its callbacks, and blocks only if it may",
        "has_work() _notify_idle_state_callbacks() process_input_queue_block get() "
        "_handle_client_request() break continue return",
        ALL,
    ),
    Order(
        f"{DP_ENGINE}.has_work",
        "a rank has work while a wave runs",
        "engines_running has_requests() batch_queue return",
    ),
    Presence(
        "v1/core/sched/scheduler.py:Scheduler.get_num_unfinished_requests",
        "a paused scheduler does not count the requests that it holds back",
        _STATES,
    ),
    Count(
        DP_ENGINE,
        "no other code reads messages, moves the pause or meets the peers",
        "_handle_client_request() step_counter= pending_pause= ignore_start_dp_wave= "
        f"set_pause_state() {_COLLECTIVES}",
        but_for=UNTESTED_METHODS,
    ),
    Presence(
        DP_ENGINE,
        "the engine has the attributes that the fixes read",
        "scheduler= model_executor= output_queue= pause_state is_scheduler_paused collective_rpc "
        "EngineCoreOutputs()",
    ),
    Presence(
        "v1/executor/abstract.py:Executor",
        "the executor says which memory is released",
        "is_sleeping sleeping_tags",
    ),
)
