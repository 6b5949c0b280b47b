"""The parts of vLLM that rankstep reads, sets or calls. The fixes list the methods that they wrap.

A member that only some releases have is marked, and is read only after a check for it.
"""

from __future__ import annotations

import asyncio
import queue
from collections.abc import Awaitable, Callable, Collection
from enum import Enum
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any, Protocol

from rankstep.patching.fix import Method

if TYPE_CHECKING:
    from rankstep.engines.vllm.state import ClientState, EngineState, WorkerState

# What a front end has sent. Its form depends on the request's type.
Payload = Any


class ParallelConfig(Protocol):
    """The layout of the ranks. `scope.py` and `worker_calls.py` read more of it, by name."""

    data_parallel_rank: int
    data_parallel_size: int
    data_parallel_external_lb: bool
    data_parallel_hybrid_lb: bool
    data_parallel_master_ip: str
    world_size_across_dp: int


class ModelConfig(Protocol):
    """The model's settings."""

    is_moe: bool


class VllmConfig(Protocol):
    """All settings of a deployment."""

    model_config: ModelConfig
    parallel_config: ParallelConfig


class TCPStore(Protocol):
    """Torch's store of the data-parallel group, which rank 0's process holds."""

    port: int

    def add(self, key: str, amount: int) -> int: ...
    def append(self, key: str, value: str) -> None: ...
    def check(self, keys: list[str]) -> bool: ...
    def compare_set(self, key: str, expected: str, desired: str) -> bytes: ...
    def delete_key(self, key: str) -> bool: ...
    def get(self, key: str) -> bytes: ...


class ProcessGroup(Protocol):
    """Torch's group of the data-parallel ranks."""

    def size(self) -> int: ...


class RunningRequest(Protocol):
    """A request that the scheduler has begun."""

    num_output_placeholders: int
    discard_latest_async_tokens: bool  # Up to 0.21.


class Scheduler(Protocol):
    """An engine's requests. A custom one may lack `running` and `requests`."""

    pause_state: Enum  # UNPAUSED, PAUSED_NEW or PAUSED_ALL.
    running: Collection[RunningRequest]
    requests: Collection[str]

    def has_unfinished_requests(self) -> bool: ...


# From 0.36 the call's number; a status, SUCCESS or FAILURE; and the result or the error.
Reply = tuple[Any, ...]


class MessageQueue(Protocol):
    """One worker's replies to the mp executor. `record.py` also looks into its shared memory."""

    def dequeue(self, timeout: float | None = None, **options: object) -> Reply: ...

    # Both from 0.34.
    def readable(self) -> bool: ...
    def spin_until_readable(self, *args: object) -> None: ...


class Executor(Protocol):
    """An engine's link to its workers."""

    is_sleeping: bool
    sleeping_tags: set[str]
    collective_rpc: Method
    response_mqs: list[MessageQueue]  # Only in the mp executor.


class CheckpointState(Protocol):
    """How far a checkpoint has come."""

    name: str
    is_restored: bool


class EngineCore(Protocol):
    """One rank's `DPEngineCoreProc`. The recorder also meets its parent, which has no waves."""

    vllm_config: VllmConfig
    scheduler: Scheduler
    model_executor: Executor
    has_coordinator: bool
    dp_rank: int
    dp_group: ProcessGroup
    dp_store: TCPStore
    # With the index of the front end that is to get it.
    output_queue: queue.Queue[tuple[int | None, object]]
    process_input_queue_block: bool
    _idle_state_callbacks: list[Callable[[object], None]]
    engines_running: bool
    current_wave: int
    step_counter: int
    pending_pause: bool  # From 0.21.
    ignore_start_dp_wave: bool  # From 0.21.
    dp_sync_interval: int  # From 0.30.
    reject_new_requests: bool  # From 0.33.
    _checkpoint_state: CheckpointState  # From 0.34.
    collective_rpc: Method
    run_busy_loop: Method
    _handle_client_request: Method
    _rankstep: EngineState  # Ours.

    def _send_engine_dead(self) -> None: ...
    def has_work(self) -> bool: ...
    def is_scheduler_paused(self) -> bool: ...
    def pause_scheduler(self, mode: object, clear_cache: bool) -> object: ...
    def resume_scheduler(self) -> None: ...
    def wake_up(self, *args: object) -> object: ...


class ModelRunner(Protocol):
    """What runs a worker's model. Each of its batch's block tables has a `slot_mapping`."""

    input_batch: Any
    _dummy_run: Callable[..., object]


class WorkerBase(Protocol):
    """A process that runs forwards. Its `execute_model` and `execute_dummy_batch` can be timed."""

    vllm_config: VllmConfig
    rank: int
    device: object
    model_runner: ModelRunner  # Not in every worker.
    _rankstep: WorkerState  # Ours.

    def synchronize_device(self) -> None: ...  # From 0.29.


class Coordinator(Protocol):
    """The process that starts each wave."""

    proc: BaseProcess


class ClientResources(Protocol):
    """What a client runs in the background."""

    engine_dead: bool
    output_queue_task: asyncio.Task[None] | None
    coordinator: Coordinator | None


class AsyncSocket(Protocol):
    """A ZeroMQ socket."""

    def send(self, message: bytes) -> Awaitable[None]: ...


class OutputQueue(Protocol):
    """An `asyncio.Queue`, with the tasks that wait on it."""

    _getters: Collection[object]

    def empty(self) -> bool: ...


class CoreClient(Protocol):
    """A front end's `DPAsyncMPClient`, which talks to the engines."""

    vllm_config: VllmConfig
    resources: ClientResources
    client_index: int
    core_engines: list[bytes]
    engine_ranks_managed: list[int]
    engines_running: bool
    current_wave: int
    outputs_queue: OutputQueue
    utility_results: dict[int, asyncio.Future[object]]
    first_req_send_socket: AsyncSocket  # Up to 0.32.
    _rankstep: ClientState  # Ours.

    def _send_input(self, request_type: Enum, request: Payload, engine: bytes) -> object: ...
    async def _call_utility_async(self, method: str, *args: object, engine: bytes) -> Any: ...


class AsyncLLM(Protocol):
    """A front end."""

    engine_core: CoreClient
    output_processor: Any  # For its `propagate_error`.
    output_handler: asyncio.Task[None] | None
