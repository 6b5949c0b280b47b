"""An RPC gets its own replies, and the first error among them at once.

Symptom: after a failed or timed-out RPC, later calls get earlier calls' answers. Or an RPC hangs
with no message, although a worker has raised.
Cause: the mp executor reads its workers' queues in order and stops at the first error, so the rest
stay queued, and an error waits behind any blocked worker.
vLLM 0.36 numbers its calls, which cures the first of these.
"""

from __future__ import annotations

import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from time import monotonic
from typing import Any

from rankstep.engines.vllm.eras import ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.upstream import EngineCore, Executor, MessageQueue, Reply
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Order

_RELIED_ON = (
    Order(
        "v1/executor/multiproc_executor.py:MultiprocExecutor.collective_rpc",
        "an RPC takes one reply from each of the executor's queues",
        "enqueue() response_mqs response_mqs= dequeue()",
        4,
    ),
    Order(
        "v1/executor/multiproc_executor.py:WorkerProc.enqueue_output",
        "a reply ends in a status and a result",
        "SUCCESS FAILURE enqueue()",
    ),
)


class _ReplyRound:
    """The replies to one RPC, read from all queues at once. A late one is read and dropped."""

    def __init__(self, queues: list[MessageQueue]) -> None:
        self._queues = queues
        self._replies: list[Future[Reply]] = []

    def reply_of(self, index: int, timeout: float | None, options: dict[str, Any]) -> Reply:
        # Not earlier: the executor first collects the replies of steps that are still in flight.
        self._replies = self._replies or [_read_in_thread(q, options) for q in self._queues]
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            pending = [reply for reply in self._replies if not reply.done()]
            for reply in self._replies:
                if reply not in pending and reply.result()[-2].name != "SUCCESS":
                    return reply.result()
            if self._replies[index] not in pending:
                return self._replies[index].result()
            left = None if deadline is None else max(0.0, deadline - monotonic())
            if not wait(pending, left, FIRST_COMPLETED).done:
                raise TimeoutError

    def queues_afterwards(self) -> list[MessageQueue]:
        if not self._replies:
            return self._queues
        pairs = zip(self._queues, self._replies, strict=True)
        return [
            _bare(queue) if reply.done() else _QueueBehind(queue, reply) for queue, reply in pairs
        ]


class _QueueInRound:
    """A worker's queue during one RPC, whose reply comes from the round."""

    def __init__(self, this_round: _ReplyRound, index: int, queue: MessageQueue) -> None:
        self._round, self._index, self._queue = this_round, index, queue

    def __getattr__(self, name: str) -> Any:
        # The executor's monitor shuts the queues down when a worker dies.
        return getattr(self._queue, name)

    def dequeue(self, timeout: float | None = None, **options: object) -> Reply:
        return self._round.reply_of(self._index, timeout, options)


class _QueueBehind:
    """A queue that still owes the reply to an earlier call."""

    def __init__(self, queue: MessageQueue, owed: Future[Reply]) -> None:
        self.queue, self._owed = queue, owed

    def __getattr__(self, name: str) -> Any:
        return getattr(self.queue, name)

    def dequeue(self, timeout: float | None = None, **options: object) -> Reply:
        if not wait([self._owed], timeout).done:
            raise TimeoutError
        return self.queue.dequeue(timeout=timeout, **options)

    @property
    def has_caught_up(self) -> bool:
        return self._owed.done()

    def readable(self) -> bool:
        return self._owed.done() and bool(self.queue.readable())

    def spin_until_readable(self, *args: object) -> None:
        if self._owed.done():
            self.queue.spin_until_readable(*args)


def owes_replies(executor: Executor) -> bool:
    """Whether some worker is still in a call whose caller has had its answer."""
    queues = getattr(executor, "response_mqs", ())
    return any(isinstance(queue, _QueueBehind) and not queue.has_caught_up for queue in queues)


def _bare(queue: MessageQueue) -> MessageQueue:
    return _bare(queue.queue) if isinstance(queue, _QueueBehind) else queue


def _read_in_thread(queue: MessageQueue, options: dict[str, Any]) -> Future[Reply]:
    # Polling with a timeout would not do: it can give up halfway through a large reply.
    reply: Future[Reply] = Future()

    def read() -> None:
        try:
            reply.set_result(queue.dequeue(**options))
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=read, name="rankstep-reply", daemon=True).start()
    return reply


def _guard(executor: Executor) -> None:
    collective_rpc = executor.collective_rpc

    def guarded(
        method: object, timeout: float | None = None, *args: object, **kwargs: object
    ) -> object:
        queues = executor.response_mqs
        is_step = len(args) > 2 or not kwargs.keys() <= {"args", "kwargs"}
        if is_step or (len(queues) == 1 and timeout is None):
            return collective_rpc(method, timeout, *args, **kwargs)
        this_round = _ReplyRound(queues)
        executor.response_mqs = [_QueueInRound(this_round, *each) for each in enumerate(queues)]
        stand_ins = executor.response_mqs
        try:
            return collective_rpc(method, timeout, *args, **kwargs)
        finally:
            # An executor that has shut down meanwhile has dropped its queues.
            if executor.response_mqs is stand_ins:
                executor.response_mqs = this_round.queues_afterwards()

    executor.collective_rpc = guarded


def _guard_executor(init: Method) -> Method:
    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        # Only this engine's executor, and only if it runs the code whose shape was checked.
        reader = type(self.model_executor).collective_rpc.__qualname__
        if agreed(self, FRESH_REPLIES.name) and reader == "MultiprocExecutor.collective_rpc":
            _guard(self.model_executor)

    return wrapper


FRESH_REPLIES = by_agreement(
    Fix(
        name="fresh-replies",
        summary="an RPC gets its own replies, and any worker's error at once",
        module=ENGINE_MODULE,
        wraps=(Wrap("DPEngineCoreProc", "__init__", _guard_executor),),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(AGREE.name,),
    )
)
