"""The ranks of a stage enter and leave the autotuner's warm-up together.

Symptom: one rank logs "Cache size after warmup" at once, and the job hangs.
Cause: it enters the next step's collectives while a peer still tunes, or it had no warm-up batch.
Upstream: NVIDIA/TensorRT-LLM#14240; #14126 added the check of the batch.
"""

from __future__ import annotations

import inspect

from rankstep.engines.trtllm.contract import (
    WARM_UP,
    WARM_UP_HOMES,
    dependencies_of,
    judge_warm_up,
    outside,
)
from rankstep.engines.trtllm.fixes.tuning.stage import stage_of
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.engines.trtllm.upstream import ModelEngine
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.tuning.peers import RanksDiverged, name_ranks

_FIRST_HOME, *_LATER_HOMES = dict.fromkeys(WARM_UP_HOMES.values())


def between_meetings(run_autotuner_warmup: Method) -> Method:
    # Deferred results are exchanged there, and the encoder's warm-up has no such step.
    reconciles = "cache_pp_send" in inspect.unwrap(run_autotuner_warmup).__code__.co_names

    def wrapper(self: ModelEngine, *args: object, **kwargs: object) -> object:
        holder = dependencies_of(self)
        stage = stage_of(holder, getattr(holder, "dist", None))
        # One home may call the other.
        if stage is None or stage.in_warm_up:
            return run_autotuner_warmup(self, *args, **kwargs)
        stage.begin_warm_up()
        stage.deferring = reconciles and LEDGER.is_active("deferred-sync")
        try:
            with stage.peers.progress.at("the warm-up"):
                stage.peers.meet("the start of the warm-up")
                result = run_autotuner_warmup(self, *args, **kwargs)
                stage.peers.meet("the end of the warm-up")
        except BaseException as error:
            stage.peers.post_failure(error)
            raise
        finally:
            stage.end_warm_up()
        return result

    return wrapper


def _on_all_or_none(create_warmup_request: Method) -> Method:
    def wrapper(self: ModelEngine, *args: object, **kwargs: object) -> object:
        batch = create_warmup_request(self, *args, **kwargs)
        stage = stage_of(self, getattr(self, "dist", None), call_roll=False)
        if stage and stage.in_warm_up:
            answers = stage.peers.meet("the warm-up batch", batch is not None)
            if any(answers.values()) and (without := [r for r in answers if not answers[r]]):
                raise RanksDiverged(
                    f"{name_ranks(without)} got no warm-up batch, and the others would wait in "
                    "the forward for ever. Leave more memory for the KV cache, or lower "
                    "max_num_tokens."
                )
        return batch

    return wrapper


WARMUP_MEETINGS = Fix(
    name="warmup-meetings",
    summary="ranks enter and leave the warm-up together",
    module=_FIRST_HOME,
    other_modules=tuple(_LATER_HOMES),
    wraps=tuple(Wrap(owner, WARM_UP, between_meetings, optional=True) for owner in WARM_UP_HOMES),
    relies_on=(),
    judge=judge_warm_up,
)

SAME_BATCH = Fix(
    name="same-batch",
    summary="all ranks raise when only some have a warm-up batch",
    module=_FIRST_HOME,
    wraps=(
        Wrap("PyTorchModelEngine", "_create_warmup_request", _on_all_or_none),
        Wrap("PyTorchModelEngine", "_general_warmup", between_meetings, optional=True),
    ),
    relies_on=(),
    judge=lambda source: outside(Era(until=Change.BATCH_CHECKED), source) or judge_warm_up(source),
    needs=(WARMUP_MEETINGS.name,),
)
