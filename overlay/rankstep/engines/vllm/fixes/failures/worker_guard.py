"""Makes each worker tell the group when a step raises.

Upstream hears only the worker that replies, and under async scheduling may drop even its error.
"""

from __future__ import annotations

import json
from typing import Any

from rankstep.engines.vllm.fixes.failures.board import COUNT, FATAL, LOG, LONGEST_TEXT
from rankstep.engines.vllm.upstream import EngineCore

STEP_RAISED = "step"
_STEPS = ("execute_model", "sample_tokens", "execute_dummy_batch")


def guard_workers(engine: EngineCore) -> None:
    address = engine.vllm_config.parallel_config.data_parallel_master_ip, engine.dp_store.port
    rank, steps, keys, longest = engine.dp_rank, _STEPS, (LOG, COUNT), LONGEST_TEXT
    kind, call, dumps = FATAL, STEP_RAISED, json.dumps

    # Nested so that it is pickled by value: a worker's host may have no rankstep.
    def guard(wrapper: Any) -> None:
        def tell(name: str, error: Exception) -> None:
            patience = __import__("datetime").timedelta(seconds=5)
            store = __import__("torch").distributed.TCPStore(*address, timeout=patience)
            summary = f"worker {wrapper.worker.rank} of rank {rank} has raised in {name}"
            entry = dumps([kind, rank, call, summary, repr(error)[:longest]])
            store.compare_set(f"{keys[0]}/{store.add(keys[1], 1)}", "", entry)

        def guarded(name: str) -> Any:
            # What the wrapper leaves to its worker is looked up at each call, as before.
            own = getattr(wrapper, name) if hasattr(type(wrapper), name) else None

            def step(*args: object, **kwargs: object) -> object:
                try:
                    return (own or wrapper.__getattr__(name))(*args, **kwargs)
                except Exception as error:
                    with __import__("contextlib").suppress(Exception):
                        tell(name, error)
                    raise

            return step

        vars(wrapper).update({name: guarded(name) for name in steps})

    engine.model_executor.collective_rpc(guard)
