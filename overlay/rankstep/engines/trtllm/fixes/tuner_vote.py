"""Ranks tell each other about their cache hits, and agree on each profile before they tune.

Symptom: a job hangs in silence in the autotuner's warm-up.
Cause: a rank that hits returns from `choose_one`, and its peers wait for it in a collective.
Upstream: NVIDIA/TensorRT-LLM#14240. Its later vote, `_needs_rank_agreement`, gives way to this one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from rankstep.engines.trtllm.contract import TUNER_MODULE, judge_tuner, judge_warm_up
from rankstep.engines.trtllm.fixes.tuning.call import Call, current_call, opened
from rankstep.engines.trtllm.fixes.tuning.deferred import choose_deferred
from rankstep.engines.trtllm.fixes.tuning.lockstep import choose_in_lockstep
from rankstep.engines.trtllm.fixes.tuning.reconcile import reconcile
from rankstep.engines.trtllm.fixes.tuning.shared import choose_shared
from rankstep.engines.trtllm.fixes.tuning.stage import stage_of
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.engines.trtllm.upstream import OpConfig, OpRunner, OptimizationProfile, Tuner
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.settings import read_words

_COMMUNICATING_RUNNERS = {"sm100megamoenvfp4runner"}


def _vote_when_tuning(choose_one: Method) -> Method:
    def wrapper(self: Tuner, /, *args: Any, **kwargs: Any) -> object:
        if self.is_tuning_mode:
            return _choose(self, choose_one, *args, **kwargs)
        return choose_one(self, *args, **kwargs)

    return wrapper


def _choose(
    tuner: Tuner,
    choose_one: Method,
    /,
    custom_op: str,
    runners: list[OpRunner],
    tuning_config: OpConfig,
    inputs: object,
    **kwargs: object,
) -> object:
    strategy = tuning_config.distributed_tuning_strategy
    capture = getattr(tuner, "_active_capture", None)
    alone = strategy.name == "INDEPENDENT" or not runners or (capture and capture.is_replaying())
    stage = None if alone else stage_of(tuner, tuner._dist)
    if stage and strategy.name == "PARALLEL" and any(map(_communicates, runners)):
        # A copy, because runners share their configuration.
        merge = type(strategy)["MERGE"]
        tuning_config = dataclasses.replace(tuning_config, distributed_tuning_strategy=merge)
    upstream = functools.partial(
        choose_one, tuner, custom_op, runners, tuning_config, inputs, **kwargs
    )
    if stage is None:
        with opened(None):
            return upstream()
    stage.deputy.start()
    call = Call(tuner, custom_op, runners, tuning_config, inputs, upstream)
    stage.shared_ops[custom_op] = call.root_decides
    if call.strategy == "MERGE":
        return choose_in_lockstep(stage, call)
    # The outer op's timings would suffer if a nested one ran with the best of only a share.
    if stage.deferring and not call.nested:
        return choose_deferred(stage, call)
    return choose_shared(stage, call)


def _communicates(runner: OpRunner) -> bool:
    kind: type = type(runner)
    alone = getattr(runner, "world_size", None) == 1
    return _is_listed(kind) and not alone and LEDGER.is_active(LOCKSTEP.name)


# A nested op comes here for every timed run of the outer one.
@functools.lru_cache(maxsize=256)
def _is_listed(runner_class: type) -> bool:
    names = _COMMUNICATING_RUNNERS.union(read_words("RANKSTEP_LOCKSTEP_RUNNERS"))
    return any(ancestor.__name__.lower() in names for ancestor in runner_class.__mro__)


def _tune_where_voted(should_current_rank_tune: Method) -> Method:
    def wrapper(self: Tuner, *args: object, **kwargs: object) -> object:
        call = current_call()
        return (call and call.tunes_here) or should_current_rank_tune(self, *args, **kwargs)

    return wrapper


def _note_profile(profile_runners: Method) -> Method:
    def wrapper(
        self: Tuner,
        /,
        custom_op: str,
        runners: object,
        input_tensors: object,
        profile: OptimizationProfile,
        *args: object,
        **kwargs: object,
    ) -> object:
        if call := current_call():
            call.profile_in_hand = call.keys_for(profile.get_opt_shapes())
        stage = stage_of(self, self._dist, call_roll=False)
        with stage.deputy.silenced() if stage else contextlib.nullcontext():
            return profile_runners(
                self, custom_op, runners, input_tensors, profile, *args, **kwargs
            )

    return wrapper


def _deal_as_voted(parallelize_tactics: Method) -> Method:
    def wrapper(
        self: Tuner, all_valid_tactics: Iterable[object], *args: object, **kwargs: object
    ) -> object:
        call = current_call()
        if call and call.profile_in_hand in call.shares:
            place, tuners = call.shares[call.profile_in_hand]
            return list(all_valid_tactics)[place::tuners]
        return parallelize_tactics(self, all_valid_tactics, *args, **kwargs)

    return wrapper


def _exchange_as_voted(sync_cache_data: Method) -> Method:
    def wrapper(self: Tuner, *args: object, **kwargs: object) -> object:
        call = current_call()
        return call.in_place_of_sync() if call else sync_cache_data(self, *args, **kwargs)

    return wrapper


def _one_vote_only(needs_rank_agreement: Method) -> Method:
    def wrapper(self: Tuner, *args: object, **kwargs: object) -> object:
        return current_call() is None and needs_rank_agreement(self, *args, **kwargs)

    return wrapper


def _reconcile_first(cache_pp_send: Method) -> Method:
    # Wrapped for its place: after the forward, and before the cache is passed on or saved.
    def wrapper(self: Tuner, *args: object, **kwargs: object) -> object:
        stage = stage_of(self, self._dist, call_roll=False)
        if stage and stage.in_warm_up:
            reconcile(stage, self)
        return cache_pp_send(self, *args, **kwargs)

    return wrapper


TUNER_VOTE = Fix(
    name="tuner-vote",
    summary="ranks agree on cache hits, profile by profile",
    module=TUNER_MODULE,
    wraps=(
        Wrap("AutoTuner", "choose_one", _vote_when_tuning),
        Wrap("AutoTuner", "_should_current_rank_tune", _tune_where_voted),
        Wrap("AutoTuner", "_profile_runners", _note_profile),
        Wrap("AutoTuner", "_maybe_parallelize_tactics", _deal_as_voted),
        Wrap("AutoTuner", "_maybe_sync_cache_data", _exchange_as_voted),
        Wrap("AutoTuner", "_needs_rank_agreement", _one_vote_only, optional=True),
        Wrap("AutoTuner", "cache_pp_send", _reconcile_first),
    ),
    relies_on=(),
    judge=judge_tuner,
)

LOCKSTEP = Fix(
    name="lockstep",
    summary="a PARALLEL runner that communicates is tuned as MERGE",
    module=TUNER_MODULE,
    wraps=(),
    relies_on=(),
    judge=judge_tuner,
    needs=(TUNER_VOTE.name,),
)

DEFERRED_SYNC = Fix(
    name="deferred-sync",
    summary="PARALLEL and BROADCAST ops exchange their results once, at the end of the warm-up",
    module=TUNER_MODULE,
    wraps=(),
    relies_on=(),
    judge=judge_warm_up,
    needs=(TUNER_VOTE.name, "warmup-meetings"),
    opt_in=True,
)
