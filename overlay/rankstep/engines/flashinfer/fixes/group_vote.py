"""Ranks vote before they enter the autotuner's collectives, and do without those if one is absent.

Symptom: one rank logs "Config cache hit" or goes on, and the others stay at "Tuning".
Cause: each timing ends in an all-reduce, and nothing makes sure that all ranks time the same.
Upstream: vllm-project/vllm#57423 and #57198.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rankstep import __version__
from rankstep.engines.flashinfer.contract import MARKS, SET_GROUP, TUNER_MODULE, judge_tuner
from rankstep.engines.flashinfer.fixes.call import name_tactic
from rankstep.engines.flashinfer.fixes.group import TuningGroup
from rankstep.engines.flashinfer.hazards import Change
from rankstep.engines.flashinfer.ledger import LEDGER
from rankstep.engines.flashinfer.upstream import OpRunner, ProcessGroup, Tuner, keys_of
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.tuning.mailbox import LogMailbox
from rankstep.tuning.peers import Peers

# The groups that have been set since the last None, the current one last. Nothing outlives that,
# because a store that is kept holds its port.
_SET: dict[ProcessGroup, TuningGroup | None] = {}
_TIMES_SET: weakref.WeakKeyDictionary[ProcessGroup, int] = weakref.WeakKeyDictionary()


def _current() -> TuningGroup | None:
    return next(reversed(_SET.values()), None)


def _follow_group(set_group: Method) -> Method:
    def wrapper(group: ProcessGroup | None) -> None:
        set_group(group)
        if group is not None:
            _SET[group] = _SET.pop(group) if group in _SET else _form(group)
        while group is None and _SET:
            if ended := _SET.popitem()[1]:
                ended.end()

    return wrapper


def _form(group: ProcessGroup) -> TuningGroup | None:
    try:
        rank, size, store = group.rank(), group.size(), group.get_group_store()
    except AttributeError:
        LEDGER.report_gap("FlashInfer's autotuner stays stock: its group has no store")
        return None
    _TIMES_SET[group] = _TIMES_SET.get(group, 0) + 1
    # Ranks with another release of rankstep are not heard, like ranks without it.
    mailbox = LogMailbox(store, f"rankstep/{__version__}/tuning/{_TIMES_SET[group]}", rank, size)
    return TuningGroup(Peers(mailbox, rank, range(size))) if size > 1 else None


def _follow_call(method: Method) -> Method:
    def wrapper(self: Tuner, /, *args: Any, **kwargs: Any) -> object:
        if self.is_tuning_mode and (group := _current()):
            return tune(group, self, *args, **kwargs)
        return method(self, *args, **kwargs)

    def tune(
        group: TuningGroup,
        tuner: Tuner,
        /,
        custom_op: str,
        runners: list[OpRunner],
        *args: object,
        **kwargs: object,
    ) -> object:
        with tuner._lock, _noting_tactics(tuner, group), group.calling(custom_op, runners) as call:
            if group.upstream_agrees and len(group.calls) == 1:
                group.agree_on("call", call)
            result = method(tuner, custom_op, runners, *args, **kwargs)
            return (runners[0], -1) if call.falls_back else result

    return wrapper


@contextmanager
def _noting_tactics(tuner: Tuner, group: TuningGroup) -> Iterator[None]:
    blocklist, thread = tuner._blocklist, threading.get_ident()
    if "filter" in vars(blocklist):
        yield
        return
    upstream = blocklist.filter

    def noting(op: str, runner: OpRunner, tactics: list[object]) -> list[object]:
        tactics = upstream(op, runner, tactics)
        # Upstream's compiling threads call it too, for later profiles.
        if thread == threading.get_ident() and group.calls:
            group.calls[-1].offered[id(runner)] = tactics
        return tactics

    blocklist.filter = noting
    try:
        yield
    finally:
        del blocklist.filter


def _follow_profile(search_cache: Method) -> Method:
    def wrapper(self: Tuner, /, *args: Any, **kwargs: Any) -> object:
        if self.is_tuning_mode and (group := _current()) and group.calls:
            return look_up(group, self, *args, **kwargs)
        return search_cache(self, *args, **kwargs)

    def look_up(
        group: TuningGroup,
        tuner: Tuner,
        /,
        custom_op: str,
        runners: list[OpRunner],
        input_shapes: object,
        tuning_config: object,
        inputs: object = None,
        **kwargs: object,
    ) -> object:
        arguments = tuner, custom_op, runners, input_shapes, tuning_config, inputs
        search = functools.partial(search_cache, *arguments, **kwargs)
        call = group.calls[-1]
        if runners is not call.runners:
            return search()
        if call.profile < 0:
            call.profiles = tuner.stats.tuned_op_total_configs[custom_op]
        return call.look_up(search, keys_of(*arguments))

    return wrapper


def _vote_before_timing(profile_single_kernel: Method) -> Method:
    def wrapper(
        self: Tuner, /, runner: OpRunner, inputs: object, tactic: object, *args: Any, **kwargs: Any
    ) -> object:
        upstream = functools.partial(
            profile_single_kernel, self, runner, inputs, tactic, *args, **kwargs
        )
        if not (group := _current()):
            return upstream()
        call = group.calls[-1] if group.calls else None
        index = call.index_of(runner) if call else None
        measure = group.deputy.silenced()(upstream)
        if call is None or index is None:
            return measure()
        if index not in call.timers and not call.falls_back:
            call.timers[index] = group.agree_on_timer(call, index)
        if call.falls_back:
            return math.inf
        return call.timers[index].time(name_tactic(tactic), measure)

    return wrapper


def _vote_before_preparation(sync_oom: Method) -> Method:
    def wrapper(*args: object, **kwargs: object) -> object:
        if (group := _current()) and group.calls and not group.upstream_agrees:
            group.agree_on("preparation", group.calls[-1])
        return sync_oom(*args, **kwargs)

    return wrapper


GROUP_VOTE = Fix(
    name="group-vote",
    summary="ranks that differ in what they tune share picks and times in place of the all-reduce",
    module=TUNER_MODULE,
    wraps=(
        Wrap("", SET_GROUP, _follow_group),
        Wrap("", MARKS[Change.MEMORY_AGREED], _vote_before_preparation, optional=True),
        Wrap("AutoTuner", "choose_one", _follow_call),
        Wrap("AutoTuner", "rank_tactics", _follow_call, optional=True),
        Wrap("AutoTuner", "search_cache", _follow_profile),
        Wrap("AutoTuner", "_profile_single_kernel", _vote_before_timing),
    ),
    relies_on=(),
    judge=judge_tuner,
)
