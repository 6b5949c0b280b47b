"""A dummy batch writes nothing into the KV cache.

Symptom: a request's tokens change after a keep-mode pause, or when its prefix comes from the cache.
Cause: a dummy batch takes its cache slots from a buffer that still holds the last real step's.
Not needed from vLLM 0.20 (https://github.com/vllm-project/vllm/pull/39444).
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import ENGINE_MODULE, RUNNER, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.ledger import LEDGER
from rankstep.engines.vllm.upstream import EngineCore, WorkerBase
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import Presence

_RELIED_ON = (
    Presence(
        f"{RUNNER}._get_slot_mappings",
        "a batch's slots are its block tables' buffers, in which -1 means none",
        "input_batch block_table slot_mapping gpu fill_()",
    ),
)


def _reach_workers(init: Method) -> Method:
    # Nested so that it is pickled by value: a worker's host may have no rankstep.
    def pad_slots(worker: WorkerBase) -> None:
        dummy_run = getattr(getattr(worker, "model_runner", None), "_dummy_run", None)
        # Other runners keep their slots in other ways.
        if not dummy_run or dummy_run.__module__ != "vllm.v1.worker.gpu_model_runner":
            return
        runner = worker.model_runner

        def padded(*args: object, **kwargs: object) -> object:
            with __import__("torch").inference_mode():
                for table in runner.input_batch.block_table.block_tables:
                    # The kernels skip this slot. Each real step fills the buffer anew.
                    table.slot_mapping.gpu.fill_(-1)
            return dummy_run(*args, **kwargs)

        runner._dummy_run = padded

    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        if agreed(self, PAD_DUMMY.name):
            try:
                self.model_executor.collective_rpc(pad_slots)
            except Exception as error:
                LEDGER.leave_out([PAD_DUMMY.name], f"a worker refused it: {error!r}")

    return wrapper


PAD_DUMMY = by_agreement(
    Fix(
        name="pad-dummy",
        summary="a dummy batch writes nothing into the KV cache",
        module=ENGINE_MODULE,
        wraps=(Wrap("DPEngineCoreProc", "__init__", _reach_workers),),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(until=Change.DUMMY_PADDED), _RELIED_ON),
        needs=(AGREE.name,),
        skipped_with_needs=True,
    ),
    safe_alone=True,
)
