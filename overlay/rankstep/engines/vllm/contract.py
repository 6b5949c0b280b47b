"""What each fix relies on in vLLM's code, and whether an install has that in a known shape.

A reliance names only what our wrappers need. None counts a `raise` that refuses a call, since any
call may raise.

A job loads this only if its vLLM is not a release that ci/record_shapes.py has seen.
"""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any

from rankstep.engines.vllm.eras import CLIENT, COORDINATOR, CORE, DP_ENGINE, RUNNER, SIGNS, outside
from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Assessment, Need
from rankstep.patching.reliance import ALL, Count, Flow, IfPresent, Order, Presence, Reliance
from rankstep.patching.shapes import Source, UnreadableSource

# Written by ci/record_shapes.py: reliance -> shape -> releases.
KNOWN_SHAPES = Path(__file__).with_name("shapes.json")
_QUALIFY = "run `rankstep qualify` to try the fixes on it"
_ENGINE = f"{CORE}:EngineCoreProc"
_LLM = "v1/engine/async_llm.py:AsyncLLM"
_EXECUTOR = "v1/executor/multiproc_executor.py"
_SCHEDULER = "v1/core/sched/scheduler.py:Scheduler"
_DP_CLIENT = f"{CLIENT}:DPAsyncMPClient"
_BALANCER = f"{CLIENT}:DPLBAsyncMPClient"
_VOTING = f"{DP_ENGINE}._has_global_unfinished_reqs"
_WAVE = "engines_running= engines_running current_wave= current_wave"
_VOTE = "pending_pause= pending_pause ignore_start_dp_wave= ignore_start_dp_wave"
_COLLECTIVES = "has_unfinished_dp() sync_dp_state() barrier() all_reduce()"
_STATES = "UNPAUSED PAUSED_NEW PAUSED_ALL"
_TOKENS = (
    "num_output_placeholders num_output_placeholders= "
    "discard_latest_async_tokens discard_latest_async_tokens="
)
# take-turns is left out beside elastic EP and fault tolerance, so their code never meets it.
_FEATURES = r"def (_?eep_|\w*elastic_ep)\w*|self.(enable_fault_tolerance|eep_\w+ is not None)"
_CONTROL_CALLS = "collective_rpc pause_scheduler pause_generation resume_scheduler sleep wake_up"

# With any fix, each message passes our wrapper. A utility call has four parts, and its method is
# looked up on the engine, which has our wrappers, and not on its type.
_DISPATCH = Flow(
    f"{_ENGINE}._handle_client_request", "request getattr(.) type _invoke_utility_method", ALL
)
# A pause stops the scheduler, and ends at once or in a callback of the idle engine.
_PAUSE = Order(
    f"{_ENGINE}.pause_scheduler",
    f"{_STATES} abort keep set_pause_state() finish_requests() _pause_complete() has_work "
    "_idle_state_callbacks append() set_result() return",
    2,
)
# A sleep releases the memory when its pause is over.
_SLEEP = Order(f"{_ENGINE}.sleep", "level pause_scheduler() add_done_callback() sleep() return", 2)
# A call goes to one engine with its method's name, and waits in a table.
_ROLL_CALL = Order(
    f"{CLIENT}:AsyncMPClient._call_utility_async",
    "utility_results client_index method UTILITY encode()",
    ALL,
)
_PAD_DUMMY = (
    # A batch's slots are its block tables' buffers, in which -1 means none.
    Presence(f"{RUNNER}._get_slot_mappings", "input_batch block_table slot_mapping gpu fill_()"),
    # The groups' builders take their blocks from the device's tables.
    Presence(
        f"{RUNNER}._build_attention_metadata",
        "input_batch block_table get_device_tensor() attn_groups",
    ),
    # Each real step uploads its block tables.
    Presence(f"{RUNNER}._prepare_inputs", "commit_block_table()"),
    # The second runner's dummy batch takes the tables that each real step gathers.
    Presence(
        "v1/worker/gpu/block_table.py:BlockTables.get_dummy_block_tables", "input_block_tables"
    ),
)
# These matter only while a reset marks requests, since clean-pause otherwise leaves it alone.
_KEPT_TOKEN = (
    # The scheduler resets the cache, and marks the next token of each running request.
    Order(f"{_ENGINE}.reset_prefix_cache", "reset_prefix_cache()"),
    Order(f"{_SCHEDULER}.reset_prefix_cache", f"running {_TOKENS}"),
    # The mark does nothing but discard one token.
    Order(
        "v1/core/sched/async_scheduler.py:AsyncScheduler._update_request_with_output",
        f"{_TOKENS} return",
    ),
)
_SLEEP_GUARD = (
    _SLEEP,
    # A wake-up restores the memory, and then resumes.
    Order(f"{_ENGINE}.wake_up", "wake_up() resume_scheduler()", 1),
    # The executor says which memory is released.
    Presence("v1/executor/abstract.py:Executor", "is_sleeping sleeping_tags"),
)
_TAKE_TURNS = (
    _PAUSE,
    _ROLL_CALL,
    # A request has two parts, and a call is answered once, when its result is there.
    Flow(f"{_ENGINE}._handle_client_request", "request add_request(.) _invoke_utility_method()"),
    Order(
        f"{DP_ENGINE}._invoke_utility_method",
        "get_result() add_done_callback() UtilityResult() failure_message= enqueue_output() return",
    ),
    # From 0.18 one method turns calls away during a shutdown.
    Presence(f"{_ENGINE}._handle_client_request", "_reject_utility_in_shutdown()"),
    # Every callback of the idle engine is run.
    Order(
        f"{_ENGINE}._notify_idle_state_callbacks",
        "_idle_state_callbacks pop() return break continue",
        ALL,
    ),
    # A rank has the group's store before its caches, and then waits for READY.
    Order(
        f"{DP_ENGINE}.__init__",
        "has_coordinator= dp_rank= dp_group= dp_store= _initialize_kv_caches() wait()",
    ),
    # The coordinator says READY when it has heard from every engine, before its `while True`.
    Order(COORDINATOR, "engines READY recv() send(.)", but_for="True"),
    # It passes an engine's start of a wave on to its peers.
    Order(COORDINATOR, "start_wave wave_complete _send_start_wave()"),
    # Each turn reads the input, steps and then votes. Stock needs as many forwards on each rank.
    Order(
        f"{DP_ENGINE}.run_busy_loop",
        "_process_input_queue() _process_engine_step()+ has_unfinished_requests "
        f"execute_dummy_batch() _has_global_unfinished_reqs() {_WAVE} step_counter= "
        "resume_scheduler() continue break return",
        but_for=_FEATURES,
    ),
    # Each step is counted, and only a vote ends a wave or a pause.
    Order(_VOTING, f"local_unfinished step_counter= {_VOTE} {_COLLECTIVES} return", ALL, _FEATURES),
    # The ranks step until all of them want to pause.
    Order("config/parallel.py:ParallelConfig.sync_dp_state", "item size return[0] return[1]"),
    # A pause asks for a vote.
    Order(f"{DP_ENGINE}._pause_complete", f"{_WAVE} {_VOTE} has_work return", ALL),
    # A resume meets the peers only in its barrier. We pass one on only when a pause has ended.
    Order(
        f"{DP_ENGINE}.resume_scheduler",
        f"{_STATES} set_pause_state() {_WAVE} {_VOTE} {_COLLECTIVES} return",
        ALL,
        f"{_FEATURES}|self.(pending_pause|engines_running)|not self.ignore_start_dp_wave",
    ),
    # A wake-up starts the rank, and a request may bring a later wave.
    Order(
        f"{DP_ENGINE}._handle_client_request", f"START_DP_WAVE add_request {_WAVE} {_VOTE} return"
    ),
    Order(f"{DP_ENGINE}.add_request", "current_wave= request_wave", ALL),
    # An idle engine runs its callbacks, blocks only if it may, and hands on all that it reads.
    Order(
        f"{DP_ENGINE}._process_input_queue",
        "has_work _notify_idle_state_callbacks() process_input_queue_block get() get_nowait() "
        "_handle_client_request(.) break continue return",
        ALL,
    ),
    # Elsewhere it handles only listed kinds of message. Ours can wait, but a wake-up would not.
    Count(DP_ENGINE, "_handle_client_request()", but_for=r"def _process_input_queue|\S+ in [\w.]+"),
    Count(CORE, "START_DP_WAVE"),
    # A rank has work while a wave runs.
    Order(f"{DP_ENGINE}.has_work", "engines_running has_requests batch_queue return"),
    # A paused scheduler does not count the requests that it holds back.
    Presence(f"{_SCHEDULER}.get_num_unfinished_requests", _STATES),
    # No other code moves the pause or meets the peers.
    Count(
        DP_ENGINE,
        f"step_counter= pending_pause= ignore_start_dp_wave= set_pause_state() {_COLLECTIVES}",
        but_for=_FEATURES,
    ),
    # Only a caller pauses or resumes. A new public method that does so runs as on stock.
    Count(
        DP_ENGINE, "pause_scheduler() pause_generation() resume_scheduler()", but_for="def [^_].*"
    ),
    # These are one pause each.
    Order(f"{DP_ENGINE}.pause_generation", "pause_scheduler() return", 1),
    IfPresent(f"{DP_ENGINE}.checkpoint_prepare", "mode pause_generation() _checkpoint_state="),
    # The engine has the names that the fix uses.
    Presence(
        DP_ENGINE,
        "scheduler= model_executor= output_queue= pause_state is_scheduler_paused is_sleeping "
        "collective_rpc EngineCoreOutputs() ADD ABORT UTILITY",
    ),
    # A front end wakes the ranks with FIRST_REQ on one socket, and in no other way.
    Order(
        f"{_DP_CLIENT}.add_request_async",
        "engines_running engines_running= FIRST_REQ first_req_send_socket send() _send_input()",
    ),
    Presence(f"{_DP_CLIENT}.__init__", "first_req_send_socket= current_wave="),
    # A call goes to every engine under the name that it was given, and only by the wrapped ways.
    Order(
        f"{_BALANCER}.call_utility_async", "method core_engines _call_utility_async() gather()", ALL
    ),
    Count(
        _BALANCER,
        "_call_utility_async()",
        but_for=f"{_FEATURES}|def call_utility(_all)?_async|"
        # Any other call may go to one engine.
        rf"self._call_utility_async\('(?!{_CONTROL_CALLS.replace(' ', '|')}).*",
    ),
    # The control calls go by the names that the fix knows.
    Presence(_BALANCER, _CONTROL_CALLS),
    Presence(
        _LLM,
        "collective_rpc_async() pause_scheduler_async() pause_generation_async() "
        "resume_scheduler_async() sleep_async() wake_up_async()",
    ),
)
_FAST_PAUSE = (
    # A step says whether it ran.
    Order(f"{DP_ENGINE}._process_engine_step", "step_fn() return", ALL),
    # Nothing keeps the ranks from voting at a multiple of a known number of steps.
    Order(
        _VOTING,
        "step_counter return",
        but_for=f"{_FEATURES}|self.step_counter % (self.dp_sync_interval|32|16) != 0",
    ),
    # A pause sleeps once, after the engines have answered, and a drain between its looks at them.
    Order(
        f"{_LLM}.pause_generation",
        "pause_scheduler_async() pause_generation_async() asyncio sleep()",
    ),
    Order(f"{_LLM}.wait_for_requests_to_drain", "dp_engines_running() asyncio sleep() return"),
    # Outputs come through one queue, and one attribute says whether the engines run.
    Order(f"{_DP_CLIENT}.get_output_async", "outputs_queue get()"),
    Order(f"{_DP_CLIENT}.dp_engines_running", "engines_running return"),
)
_FRESH_REPLIES = (
    # An RPC takes its replies from the queues that the executor then has.
    Flow(
        f"{_EXECUTOR}:MultiprocExecutor.collective_rpc",
        "enqueue() response_mqs response_mqs= dequeue()",
        4,
    ),
    # It reaches the workers once.
    Count(f"{_EXECUTOR}:MultiprocExecutor.collective_rpc", "enqueue()"),
    # Each sends one reply, which ends in a status and a result.
    Order(f"{_EXECUTOR}:WorkerProc.enqueue_output", "SUCCESS FAILURE enqueue()"),
    # A queue is a ring of flagged blocks in shared memory, or a socket.
    Presence(
        "distributed/device_communicators/shm_broadcast.py:MessageQueue",
        "_is_local_reader= remote_socket= current_idx= local_reader_rank= get_metadata()",
    ),
)
_NAME_FAILURES = (
    _ROLL_CALL,
    # An RPC is one call of the executor.
    Order(f"{_ENGINE}.collective_rpc", "collective_rpc() return", 4),
    # An engine has a thread for each direction.
    Presence(
        _ENGINE,
        "process_input_sockets process_output_sockets run_busy_loop _send_engine_dead "
        "output_queue= engine_index= UtilityOutput() UtilityResult()",
    ),
    # A late answer to a call that has failed does no harm.
    Order(
        f"{CLIENT}:_process_utility_output",
        "pop() set_result() set_exception() InvalidStateError raise",
    ),
    # A front end notes what has died, can fail all of its requests, and is asked about its health.
    Presence(
        f"{CLIENT}:AsyncMPClient", "output_queue_task= engine_dead= coordinator= EngineDeadError()"
    ),
    Presence(
        _LLM, "engine_core= output_processor= propagate_error() add_request check_health dead_error"
    ),
)
_WHOLE_UPDATES = (
    # An engine without waves reads its input before each step.
    Order(f"{_ENGINE}.run_busy_loop", "_process_input_queue() _process_engine_step()"),
    # Our wrapper of that reading takes no arguments.
    Order(f"{_ENGINE}._process_input_queue", "", ALL),
    # All forwards begin in these.
    Presence(_ENGINE, "step_fn= execute_dummy_batch input_queue="),
)
RELIES_ON: dict[str, tuple[Reliance, ...]] = {
    "pad-dummy": _PAD_DUMMY,
    "clean-pause": (_PAUSE, _SLEEP, *_KEPT_TOKEN),
    "sleep-guard": _SLEEP_GUARD,
    "take-turns": _TAKE_TURNS,
    "fast-pause": _FAST_PAUSE,
    "fresh-replies": _FRESH_REPLIES,
    "name-failures": _NAME_FAILURES,
    "whole-updates": _WHOLE_UPDATES,
}
# The other fixes are needed on every release.
_ERAS = {
    "pad-dummy": Era(until=Change.ONE_RUNNER),
    "clean-pause": Era(until=Change.PAUSE_SYNCS),
}


def files_relied_on() -> list[str]:
    places = [each.function for reliances in RELIES_ON.values() for each in reliances]
    return sorted({place.partition(":")[0] for place in (*places, *(s[0] for s in SIGNS.values()))})


def read_install(source: Source) -> dict[str, Any]:
    """Return the hazards that this vLLM has, and the need of each fix that it should not get."""
    findings = {name: judge(name, source) for name in RELIES_ON}
    needs = {
        name: [finding.need.value, finding.reason, finding.advice]
        for name, finding in findings.items()
        if finding.need is not Need.NEEDED
    }
    hazards = []
    for hazard in HAZARDS:
        try:
            is_absent = outside(hazard.era, source) is not None
        except UnreadableSource:
            is_absent = False
        if not is_absent:
            hazards.append(hazard.id)
    return {"hazards": hazards, "needs": needs}


def judge(fix: str, source: Source) -> Assessment:
    if patches := [each.name for each in source.patches if fix in each.listed("Replaces-Fixes")]:
        return Assessment(Need.PATCHED, f"by the patch {patches[0]}")
    try:
        if finding := outside(_ERAS.get(fix, Era()), source):
            return finding
        changed = _unlike_nearest_release(reliances_of(fix, source), source)
    except UnreadableSource as error:
        return Assessment(Need.UNKNOWN, f"unknown code: {error}", _QUALIFY)
    if names := dict.fromkeys(each.function.partition(":")[2] for each in changed):
        return Assessment(Need.UNKNOWN, f"unknown code in {', '.join(names)}", _QUALIFY)
    return Assessment(Need.NEEDED, "")


def reliances_of(fix: str, source: Source) -> list[Reliance]:
    marks = "discard_latest_async_tokens" in source.code_of(f"{_SCHEDULER}.reset_prefix_cache")
    return [each for each in (_DISPATCH, *RELIES_ON[fix]) if marks or each not in _KEPT_TOKEN]


def _unlike_nearest_release(relies_on: list[Reliance], source: Source) -> list[Reliance]:
    """One release must have all the shapes. A mix of two releases' has never been run."""
    known = json.loads(KNOWN_SHAPES.read_text())
    alike = {r: known.get(r.key, {}).get(r.shape(source), "").split() for r in relies_on}
    nearest = Counter(release for releases in alike.values() for release in releases).most_common(1)
    return [r for r in relies_on if not nearest or nearest[0][0] not in alike[r]]
