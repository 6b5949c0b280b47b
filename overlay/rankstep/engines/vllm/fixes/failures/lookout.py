"""A thread beside each engine. It speaks for a rank whose own thread is blocked in its worker."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from dataclasses import dataclass, field

from rankstep.engines.vllm.eras import ENGINE_MODULE
from rankstep.engines.vllm.fixes.failures.board import (
    FATAL,
    FREED,
    HALTED,
    LOST_PEER,
    RAISED,
    RETRIED,
    STUCK,
    Board,
    Entry,
)
from rankstep.engines.vllm.fixes.failures.news import NEWS_CALL
from rankstep.engines.vllm.fixes.failures.trainer import JOIN, RECEIVE, Trainer
from rankstep.engines.vllm.fixes.failures.worker_guard import STEP_RAISED
from rankstep.engines.vllm.fixes.fresh_replies import owes_replies
from rankstep.engines.vllm.fixes.queries import checkpoint_phase, is_shutting_down
from rankstep.engines.vllm.fixes.turns.update import STAGES
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.patching.ledger import say
from rankstep.patching.settings import read_peer_timeout

_TICK_SECONDS = 0.5
# For the first to fail to say so, and for a signal that ends all ranks to reach this one.
_GRACE_SECONDS = 1.5


@dataclass
class WorkerCall:
    """An RPC that this rank's workers have not all ended."""

    key: str
    method: str
    began: float = field(default_factory=time.monotonic)
    has_returned: bool = False
    # When the lookout first saw that it had failed on some rank.
    failed_at: float | None = None


class Lookout:
    """Reads the board twice a second, and tells the front ends what it says."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine, self._rank = engine, engine.dp_rank
        self._timeout, self.board = read_peer_timeout(), Board(engine.dp_store)
        self._workers = list(getattr(engine.model_executor, "workers", ()))
        self.call: WorkerCall | None = None
        self.trainer: Trainer | None = None
        self._halted_at = time.monotonic()
        self.trouble: Entry | None = None
        self._posted: Entry | None = None
        self._told: dict[int, Entry | None] = {}
        self._last_steps: list[tuple[int, int]] = []
        self._failed_methods: set[str] = set()
        self._stopped, self._lock = threading.Event(), threading.RLock()
        threading.Thread(target=self._keep_looking, name="rankstep-lookout", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def begin(self, ticket: str, method: str) -> WorkerCall:
        if method in self._failed_methods:
            self._failed_methods.remove(method)
            self._post(Entry(RETRIED, self._rank, method))
        if method in STAGES:
            self._halted_at = time.monotonic()
        self.call = WorkerCall(ticket or method, method)
        return self.call

    def note_failure(self, call: WorkerCall, error: Exception) -> None:
        if call.key == call.method:
            self._failed_methods.add(call.method)
        summary = f"{call.method} has raised on rank {self._rank}"
        self._post(Entry(RAISED, self._rank, call.key, summary, str(error)))

    def die_of(self, error: Exception) -> None:
        """From the engine's thread, before upstream tells the front ends without a cause."""
        self.stop()
        own = self._worker_death() or Entry(
            FATAL, self._rank, "", f"rank {self._rank} has failed", repr(error)
        )
        # A store whose host is frozen must not keep this rank from ending.
        telling = threading.Thread(target=self._tell_of_death, args=(own,), daemon=True)
        telling.start()
        telling.join(2 * _GRACE_SECONDS)

    def _tell_of_death(self, own: Entry) -> None:
        self._post(own)
        if LOST_PEER.search(own.cause):
            time.sleep(_GRACE_SECONDS)
        with self._lock:
            try:
                self.board.refresh()
            except Exception:
                self.board.take(self._store_death())
            self.board.take(own)
            self._tell(self.board.trouble)

    def _keep_looking(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            # A process that is being checkpointed must be left as it is.
            if checkpoint_phase(self._engine) == "RUNNING" and not is_shutting_down(self._engine):
                self._look()

    def _look(self) -> None:
        engine = self._engine
        self._last_steps = [*self._last_steps[-3:], (engine.current_wave, engine.step_counter)]
        own = self._worker_death() or self._own_trouble()
        if own != self._posted:
            self._posted = own
            self._post(own or Entry(FREED, self._rank))
        try:
            with self._lock:
                self.board.refresh()
        except Exception as error:
            if "timed out" not in str(error).lower() and not self._stopped.wait(_GRACE_SECONDS):
                self.board.take(self._store_death())
        # A step that a caller has asked of an idle group fails only that call, as on stock.
        if not engine.engines_running and len(set(self._last_steps)) == 1:
            self.board.forget_fatal(STEP_RAISED)
        if (trouble := self.board.trouble) and LOST_PEER.search(trouble.cause) and not self.trouble:
            time.sleep(_GRACE_SECONDS)
            with contextlib.suppress(Exception), self._lock:
                self.board.refresh()
        if not self._stopped.is_set() and not is_shutting_down(engine):
            self._tell(self.board.trouble)
            if self.trouble and self.trouble.kind == FATAL:
                self._end()

    def _own_trouble(self) -> Entry | None:
        call, now = self.call, time.monotonic()
        if self.trainer:
            self.trainer.look_once()
        sequencer = state_of(self._engine).sequencer
        halt = sequencer.why_halted() if sequencer else None
        is_busy = bool(
            call and (not call.has_returned or owes_replies(self._engine.model_executor))
        )
        if not halt or (is_busy and call and call.method in STAGES):
            self._halted_at = now
        if call and is_busy and (stuck := self._judge_call(call, now)):
            return stuck
        is_overdue = now - self._halted_at > self._timeout
        return Entry(HALTED, self._rank, "", *halt) if halt and is_overdue else None

    def _judge_call(self, call: WorkerCall, now: float) -> Entry | None:
        waits = f"rank {self._rank} has been in {call.method} for over {self._timeout:g} s"
        if failure := self.board.first_failure_of(call.key):
            call.failed_at = call.failed_at or now
            summary = f"rank {self._rank} has been blocked since {failure.summary}"
            # The news takes a tick to get here, and another to reach the callers.
            is_overdue = now - call.failed_at + 2 * _TICK_SECONDS >= self._timeout
            return Entry(STUCK, self._rank, "", summary, failure.cause) if is_overdue else None
        call.failed_at = None
        if not self.trainer or now - call.began < self._timeout:
            return None
        if call.method == JOIN:
            workers = self._engine.vllm_config.parallel_config.world_size_across_dp
            return Entry(STUCK, self._rank, "", waits, self.trainer.describe_absence(workers))
        if call.method == RECEIVE and self.trainer.is_gone():
            return Entry(STUCK, self._rank, "", waits, f"{self.trainer} has died")
        return None

    def _worker_death(self) -> Entry | None:
        if not getattr(self._engine.model_executor, "is_failed", False):
            return None
        # Its executor ends the others, which then have no code yet or that of a SIGTERM.
        codes = {
            n: getattr(getattr(w, "proc", 0), "exitcode", 0) for n, w in enumerate(self._workers)
        }
        dead = [f"worker {n}" for n, code in codes.items() if code not in (None, 0, -15)]
        return Entry(
            FATAL, self._rank, "", f"{(dead or ['a worker'])[0]} of rank {self._rank} has died"
        )

    @staticmethod
    def _store_death() -> Entry:
        return Entry(FATAL, 0, "", "the process of rank 0, which holds the group's store, has gone")

    def _post(self, entry: Entry) -> None:
        # If the store is gone, the next look says so.
        with contextlib.suppress(Exception):
            self.board.post(entry)

    def _tell(self, trouble: Entry | None) -> None:
        with self._lock:
            if trouble != self.trouble:
                say(
                    f"rank {self._rank} "
                    + (f"cannot serve: {trouble.text}" if trouble else "can serve again")
                )
                self.trouble = trouble
            vllm = sys.modules[ENGINE_MODULE]
            for front_end in list(state_of(self._engine).listening_front_ends):
                if self._told.get(front_end) != trouble:
                    self._told[front_end] = trouble
                    news = [self._rank, *((trouble.kind, trouble.text) if trouble else ("", ""))]
                    output = vllm.UtilityOutput(NEWS_CALL, result=vllm.UtilityResult(news))
                    outputs = vllm.EngineCoreOutputs(utility_output=output)
                    self._engine.output_queue.put_nowait((front_end, outputs))

    def _end(self) -> None:
        """An orderly shutdown would wait for the stuck, and the engine's thread may be one."""
        say(f"rank {self._rank} ends, because the group cannot go on")
        state_of(self._engine).on_exit()
        # Rank 0 holds the store, from which its peers have yet to read why.
        time.sleep(2 * _TICK_SECONDS)
        with contextlib.suppress(Exception):
            self._engine._send_engine_dead()
        for worker in self._workers:
            with contextlib.suppress(Exception):
                worker.proc.kill()
        os._exit(1)
