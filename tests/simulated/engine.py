"""As much of a data-parallel engine as the ordering code touches, with rankstep's real wrappers."""

import enum
from concurrent.futures import Future
from types import SimpleNamespace

from rankstep.engines.vllm import worker
from rankstep.engines.vllm.engine_core import ProtectedEngine
from rankstep.engines.vllm.executor import WorkerCalls
from rankstep.engines.vllm.failure_log import FailureLog
from rankstep.engines.vllm.group.early_vote import EarlyVote
from rankstep.engines.vllm.group.sequencer import Sequencer
from rankstep.engines.vllm.rank import Rank
from rankstep.engines.vllm.store import Store
from simulated.scheduler import Queue

Type = enum.Enum("Type", "ADD ABORT UTILITY START_DP_WAVE")
State = enum.Enum("State", "UNPAUSED PAUSED_NEW PAUSED_ALL")
RULES = ("sleep-guard", "take-turns", "fast-pause", "name-failures", "whole-updates")
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(enable_sleep_mode=False),
)
STEPS_BETWEEN_VOTES = 4


class Requests:
    """The scheduler: how many tokens each request still needs."""

    def __init__(self):
        self.pause_state = State.UNPAUSED
        self.left, self.begun = {}, set()

    @property
    def running(self):
        return self.begun & set(self.left)

    def runnable(self):
        admits = self.pause_state is State.UNPAUSED
        drains = self.pause_state is State.PAUSED_NEW
        return [name for name in self.left if admits or (drains and name in self.begun)]

    def has_unfinished_requests(self):
        return bool(self.runnable())


class Model:
    def load_weights(self, weights):
        for _name, _tensor in weights:
            pass


class Worker:
    """It is its own wrapper. An RPC loads the tensors that its arguments name."""

    rank, vllm_config = 0, CONFIG

    def __init__(self, group, dp_rank):
        self.worker, self.model = self, Model()
        self.model_runner = SimpleNamespace(get_model=lambda: self.model)
        self._group, self._dp_rank, self.failing_rpcs = group, dp_rank, set()

    def __getattr__(self, what):
        if what in ("get_draft_model", *worker.STEPS):
            raise AttributeError(what)

        def call(*names):
            if what in self.failing_rpcs:
                self.failing_rpcs.remove(what)
                raise RuntimeError("no room")
            self.model.load_weights((name, None) for name in names)
            self._group.on_worker(self._dp_rank, what)

        return call


class Executor:
    def __init__(self, own_worker):
        self.worker, self.is_sleeping, self.sleeping_tags = own_worker, False, set()

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return [getattr(self.worker, method)(*args)]


class Engine:
    """Up to 0.20: a pause is a rank's own affair."""

    vllm_config, dp_sync_interval = CONFIG, STEPS_BETWEEN_VOTES

    def __init__(self, group, rank):
        self.group, self.dp_rank, self.engine_index = group, rank, rank
        self.dp_store, self.dp_group = group.store, SimpleNamespace(size=lambda: group.size)
        self.scheduler, self.input_queue = Requests(), Queue(group.scheduler)
        self.output_queue = SimpleNamespace(put_nowait=lambda item: group.hear(rank, item[1]))
        self.model_executor = Executor(Worker(group, rank))
        self.engines_running, self.current_wave, self.step_counter = False, 0, 0
        self.process_input_queue_block, self._idle_state_callbacks = True, []
        self.forwards = self.dummies_over_requests = self.wake_failures = 0
        self.failing_rpcs = self.model_executor.worker.failing_rpcs
        # The messages in the order in which they ran, each with the forwards before it.
        self.ran = []

    def run_busy_loop(self):
        while True:
            self._process_input_queue()
            has_executed = self._process_engine_step()
            if not has_executed:
                if not self.has_work():
                    continue
                self.execute_dummy_batch()
            unfinished = self.scheduler.has_unfinished_requests()
            self.engines_running = self._has_global_unfinished_reqs(unfinished)
            if not self.engines_running:
                self.group.end_wave(self.dp_rank, self.current_wave)
                self.current_wave, self.step_counter = self.current_wave + 1, 0

    def _process_engine_step(self):
        if batch := self.scheduler.runnable():
            self._forward(batch)
        return bool(batch)

    def execute_dummy_batch(self):
        self._forward([])

    def _has_global_unfinished_reqs(self, unfinished):
        self.step_counter += 1
        return bool(self.step_counter % STEPS_BETWEEN_VOTES or self._vote())

    def has_work(self):
        return self.engines_running or self.scheduler.has_unfinished_requests()

    def _process_input_queue(self):
        self.group.scheduler.hiccup()
        while self.input_queue or not self.has_work():
            while self._idle_state_callbacks and not self.has_work():
                self._idle_state_callbacks.pop()(self)
            if not (self.input_queue or self.process_input_queue_block):
                return
            self._handle_client_request(*self.input_queue.get())

    def _forward(self, batch):
        assert not self.model_executor.is_sleeping, "a forward on released memory"
        self.forwards += 1
        self.dummies_over_requests += bool(self.scheduler.left and not batch)
        # Under async scheduling the host is a real forward ahead of its worker.
        self.group.on_worker(self.dp_rank, "forward", ahead=bool(batch) and self.group.runs_ahead)
        for name in batch:
            self.scheduler.begun.add(name)
            self.scheduler.left[name] -= 1
        self._finish([name for name in batch if not self.scheduler.left[name]], "complete")

    def _finish(self, names, outcome):
        for name in set(names) & set(self.scheduler.left):
            del self.scheduler.left[name]
            self.group.outcomes[name] = outcome

    def _vote(self):
        return any(self.group.gather(self.dp_rank, self.scheduler.has_unfinished_requests()))

    def _handle_client_request(self, kind, request):
        if kind is Type.START_DP_WAVE:
            if request >= self.current_wave and not getattr(self, "ignore_start_dp_wave", False):
                self.current_wave, self.engines_running = request, True
        elif kind is Type.ADD:
            self.add_request(*request)
        elif kind is Type.ABORT:
            self._finish(request, "aborted")
        else:
            _, number, method, args = request
            if self._reject_utility_in_shutdown(number):
                return
            if method != "is_scheduler_paused" and method != "wake_up":
                self.ran.append((number, self.forwards))
            self._answer(number, lambda: getattr(self, method)(*args))

    def _reject_utility_in_shutdown(self, number):
        if is_ending := hasattr(self, "shutdown_state"):
            answer = SimpleNamespace(call_id=number, failure_message="Server shutting down")
            self.group.hear(self.dp_rank, SimpleNamespace(utility_output=answer))
        return is_ending

    def _answer(self, number, compute):
        try:
            outcome = {"result": compute()}
        except RuntimeError as error:
            outcome = {"failure_message": str(error)}
        if isinstance(later := outcome.get("result"), Future):
            later.add_done_callback(lambda _: self._answer(number, later.result))
        else:
            answer = SimpleNamespace(call_id=number, **outcome)
            self.group.hear(self.dp_rank, SimpleNamespace(utility_output=answer))

    def add_request(self, request, request_wave=0):
        self.ran.append((request.name, self.forwards))
        self.scheduler.left[request.name] = request.tokens

    def collective_rpc(self, what, *names):
        self.model_executor.collective_rpc(what, None, names)

    def local_call(self):
        pass

    def is_scheduler_paused(self):
        return self.scheduler.pause_state is not State.UNPAUSED

    def pause_scheduler(self, mode="abort", clear_cache=True):
        if mode == "abort":
            self._finish(self.scheduler.left, "aborted")
        self.scheduler.pause_state = State.PAUSED_ALL if mode == "keep" else State.PAUSED_NEW
        paused = Future()
        if self._pause_complete():
            paused.set_result(None)
        else:
            self._idle_state_callbacks.append(lambda _: paused.set_result(None))
        return paused

    def _pause_complete(self):
        return not self.has_work()

    def resume_scheduler(self):
        self.scheduler.pause_state = State.UNPAUSED

    def sleep(self, level, mode):
        def release(_):
            self.model_executor.is_sleeping = True
            self.model_executor.sleeping_tags = {"weights", "kv_cache"}
            self.scheduler.begun.clear()

        paused = self.pause_scheduler(mode)
        paused.add_done_callback(release)
        return paused

    def wake_up(self):
        if self.wake_failures:
            self.wake_failures -= 1
            raise RuntimeError("no room")
        self.model_executor.is_sleeping = False
        self.model_executor.sleeping_tags = set()
        self.resume_scheduler()


class VotingEngine(Engine):
    """From 0.21: a pause ends in a vote, and a resume in a barrier."""

    pending_pause = ignore_start_dp_wave = False

    def _pause_complete(self):
        self.pending_pause = self.engines_running = True
        return False

    def _vote(self):
        own = self.scheduler.has_unfinished_requests(), self.pending_pause
        work, pauses = zip(*self.group.gather(self.dp_rank, own), strict=True)
        if all(pauses):
            self.pending_pause, self.ignore_start_dp_wave = False, True
        return any(work) or any(pauses) != all(pauses)

    def resume_scheduler(self):
        if self.pending_pause or (self.engines_running and self.ignore_start_dp_wave):
            raise RuntimeError("the pause is still in flight")
        super().resume_scheduler()
        self.ignore_start_dp_wave = False
        work = self.scheduler.has_unfinished_requests()
        self.engines_running = any(self.group.gather(self.dp_rank, work, "barrier"))


def protect(core, rules):
    """What `start.py` does, with ranks that have agreed on these fixes."""
    reports, store = "name-failures" in rules, Store(core.dp_store, "")
    setup = dict.fromkeys(worker.Setup._fields) | {"workers": 1, "reports": reports}
    worker.install(
        core.model_executor.worker, setup | {"watches_weights": "whole-updates" in rules}
    )
    calls = WorkerCalls(core.model_executor, core.dp_rank, reads=False, reports=reports)
    calls.install()
    rank = Rank(core, calls, has_peers=True)
    log = FailureLog(store, core.group.size) if reports else None
    engine = core.protected = ProtectedEngine(rank, list(rules), log, has_waves=True)
    # The front ends have called the roll.
    engine._front_ends |= {0, 1}
    rank.listeners[0] = None
    if "take-turns" in rules:
        engine.sequencer = Sequencer(rank, store)
    if "fast-pause" in rules:
        EarlyVote(core, store)
