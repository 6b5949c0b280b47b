"""A pause returns only when the device has finished the last forward.

Symptom: a weight update or a sleep changes memory that a forward is still reading.
Cause: a dummy batch returns when it is launched, and a pause waits only for the host.
Not needed from vLLM 0.29 (https://github.com/vllm-project/vllm/pull/52914).
"""

from __future__ import annotations

from concurrent.futures import Future

from rankstep.engines.vllm.eras import ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.fixes.loop import PAUSE, SLEEP
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore, WorkerBase
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import say

_RELIED_ON = (PAUSE, SLEEP)


def wait_for_device(engine: EngineCore) -> None:
    """Call it between waves only, when every peer has launched its side of each forward."""

    # Nested so that it is pickled by value: a worker's host may have no rankstep.
    def synchronize(worker: WorkerBase) -> None:
        if hasattr(worker, "synchronize_device"):
            worker.synchronize_device()
        elif (accelerator := __import__("torch").accelerator).is_available():
            accelerator.synchronize()

    _after_new_forwards(engine, synchronize)


def queue_wait_for_forwards(engine: EngineCore) -> None:
    """The workers' next call then finds no forward on the device. The engine does not wait."""

    def synchronize(worker: WorkerBase) -> None:
        # Not the whole device, where a transfer of the user's may be under way.
        if (accelerator := __import__("torch").accelerator).is_available():
            accelerator.current_stream().synchronize()
        elif hasattr(worker, "synchronize_device"):
            worker.synchronize_device()

    _after_new_forwards(engine, synchronize, non_block=True)


def _after_new_forwards(engine: EngineCore, synchronize: Method, **how: bool) -> None:
    # Without a forward since, the device could only be busy with the user's own work.
    state, step = state_of(engine), (engine.current_wave, engine.step_counter)
    if state.device_idle_at != step:
        state.device_idle_at = step
        try:
            engine.model_executor.collective_rpc(synchronize, **how)
        except Exception as error:
            say(f"could not wait for the device, and went on as stock does: {error!r}")


def _then_wait_for_device(pause_scheduler: Method) -> Method:
    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> object:
        host_idle = pause_scheduler(self, *args, **kwargs)
        if not agreed(self, DEVICE_IDLE.name):
            return host_idle
        if host_idle is None:
            wait_for_device(self)
            return None
        # Callbacks run in order, so this one comes before the reply and before a sleep.
        assert isinstance(host_idle, Future)
        host_idle.add_done_callback(lambda _: wait_for_device(self))
        return host_idle

    return wrapper


DEVICE_IDLE = by_agreement(
    Fix(
        name="device-idle",
        summary="a pause waits for the device",
        module=ENGINE_MODULE,
        wraps=(Wrap("DPEngineCoreProc", "pause_scheduler", _then_wait_for_device),),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(until=Change.PAUSE_SYNCS), _RELIED_ON),
        needs=(AGREE.name,),
    )
)
