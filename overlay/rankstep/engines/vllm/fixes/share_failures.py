"""What fails on one rank is known to all, and ends every wait for that rank.

Symptom: after an error on one rank, the next call or request hangs. A headless node outlives its
head, and a worker's error in a step is lost.
Cause: the other ranks wait in a collective that the failed one never enters. Their engines are
blocked, and nothing tells them.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

import functools
from typing import Any

from rankstep.engines.vllm.eras import DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.fixes.failures.lookout import Lookout
from rankstep.engines.vllm.fixes.failures.trainer import JOIN, Trainer
from rankstep.engines.vllm.fixes.failures.worker_guard import guard_workers
from rankstep.engines.vllm.fixes.turns.messages import name_of_rpc
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import say
from rankstep.patching.reliance import Order

_RELIED_ON = (
    *AGREE.relies_on,
    Order(
        f"{DP_ENGINE}.collective_rpc",
        "an RPC is one call of the executor",
        "collective_rpc() return",
        4,
    ),
)


def _watch_calls(engine: EngineCore, lookout: Lookout, collective_rpc: Method) -> Method:
    state = state_of(engine)

    @functools.wraps(collective_rpc)
    def wrapper(method: object, *args: Any, **kwargs: Any) -> object:
        call = lookout.begin(state.ticket, name_of_rpc(method))
        if call.method == JOIN and len(args) == 3:
            lookout.trainer = Trainer(args[1] or (), args[2] or {})
        try:
            result = collective_rpc(method, *args, **kwargs)
        except TimeoutError:
            # The caller has given up. No worker has failed.
            raise
        except Exception as error:
            state.rpc_error = str(error) or repr(error)
            lookout.note_failure(call, error)
            raise
        finally:
            call.has_returned = True
        if call.method == JOIN and lookout.trainer:
            lookout.trainer.has_joined = True
        return result

    return wrapper


def _watch_loop(lookout: Lookout, run_busy_loop: Method) -> Method:
    @functools.wraps(run_busy_loop)
    def wrapper(*args: object, **kwargs: object) -> object:
        try:
            return run_busy_loop(*args, **kwargs)
        except Exception as error:
            lookout.die_of(error)
            raise
        finally:
            lookout.stop()

    return wrapper


def _then_start_lookout(init: Method) -> Method:
    def wrapper(self: EngineCore, *args: object, **kwargs: object) -> None:
        init(self, *args, **kwargs)
        if not agreed(self, SHARE_FAILURES.name):
            return
        try:
            guard_workers(self)
        except Exception as error:
            say(f"a worker's error in a step may go unheard: {error!r}")
        lookout = state_of(self).lookout = Lookout(self)
        self.collective_rpc = _watch_calls(self, lookout, self.collective_rpc)
        self.run_busy_loop = _watch_loop(lookout, self.run_busy_loop)

    return wrapper


SHARE_FAILURES = by_agreement(
    Fix(
        name="share-failures",
        summary="a failure on one rank ends its peers' waits, with its cause",
        module=ENGINE_MODULE,
        wraps=(Wrap("DPEngineCoreProc", "__init__", _then_start_lookout),),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(AGREE.name,),
        skipped_with_needs=True,
    )
)
