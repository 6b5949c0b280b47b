"""Says who waits for whom when tuning stands still. It ends nothing unless asked to.

The host cannot free a rank from a collective on the device, as when a tactic raised on its peer.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import threading
import time
from typing import NamedTuple

from rankstep.engines.trtllm.contract import TUNER_MODULE, judge_tuner
from rankstep.engines.trtllm.fixes.tuning.stage import ON_FORMING, stage_of
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.engines.trtllm.upstream import OpConfig, OpRunner, OptimizationProfile, Tuner
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.ledger import say
from rankstep.patching.settings import read_watchdog_seconds
from rankstep.tuning.deputy import is_blocked
from rankstep.tuning.peers import Peers, name_ranks

_TICKS_PER_LIMIT = 16


class _Status(NamedTuple):
    """What a watchdog tells its peers about a rank that stands still."""

    place: str
    awaited: list[int]
    failures: dict[str, str]
    # In a collective or on its device, for half of the limit.
    is_blocked: bool


def _watch(peers: Peers, limit: float) -> None:
    progress, moves, ticks, report_at = peers.progress, -1, 0, _TICKS_PER_LIMIT
    blocked_ticks = 0
    while True:
        # Counted, not read from a clock, so that a suspended job is not taken for a stuck one.
        time.sleep(limit / _TICKS_PER_LIMIT)
        ticks += 1
        if progress.moves != moves or not progress.places:
            moves, ticks, report_at = progress.moves, 0, _TICKS_PER_LIMIT
        blocked_ticks = blocked_ticks + 1 if ticks and is_blocked(progress.thread) else 0
        # Until then this thread keeps out of MPI, which could disturb a CUDA graph's capture.
        if ticks < _TICKS_PER_LIMIT // 2:
            continue
        is_long = blocked_ticks >= _TICKS_PER_LIMIT // 2
        own = _Status(str(progress), progress.awaited, dict(progress.failures), is_long)
        if peers.any_thread:
            peers.post_status(own)
            peers.poll()
        if ticks == report_at:
            report_at *= 2
            since = time.monotonic() - limit / 4
            others = {rank: said for rank, (at, said) in list(peers.statuses.items()) if at > since}
            _report(_describe(peers, own, others, limit * ticks / _TICKS_PER_LIMIT))


def _describe(peers: Peers, own: _Status, others: dict[int, _Status], seconds: float) -> str:
    elsewhere = [r for r in peers.others if r not in others or others[r].place != own.place]
    missing = own.awaited or elsewhere
    lines = [
        f"watchdog: rank {peers.rank} has stood still for {seconds:g} s in {own.place}; "
        f"missing there: {name_ranks(missing) if missing else 'no rank'}"
    ]
    for rank in missing:
        where = f"stands in {others[rank].place}" if rank in others else "still works, or has died"
        lines.append(f"  rank {rank} {where}")
    everyone = {peers.rank: own, **others}
    for rank, status in sorted(everyone.items()):
        uneven = [f for f in status.failures if any(f not in s.failures for s in everyone.values())]
        lines += [f"  rank {rank} alone raised {status.failures[f]} in {f}" for f in uneven[:1]]
    return "\n".join(lines)


def _report(message: str) -> None:
    say(message)
    with contextlib.suppress(AttributeError, OSError, RuntimeError, ValueError):
        sys.stderr.flush()
        faulthandler.dump_traceback(all_threads=True)
    if LEDGER.is_active(WATCHDOG_ABORT.name):
        os._exit(1)


def _start(peers: Peers) -> None:
    if LEDGER.is_active(WATCHDOG.name):
        arguments = peers, read_watchdog_seconds()
        threading.Thread(target=_watch, args=arguments, name="rankstep", daemon=True).start()


def _mark_profile(profile_runners: Method) -> Method:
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
        stage = stage_of(self, self._dist, call_roll=False)
        place = f"op {custom_op}, profile {profile.get_opt_shapes()}"
        with stage.peers.progress.at(place) if stage else contextlib.nullcontext():
            return profile_runners(
                self, custom_op, runners, input_tensors, profile, *args, **kwargs
            )

    return wrapper


def _mark_tactic(profile_single_kernel: Method) -> Method:
    def wrapper(
        self: Tuner,
        /,
        runner: OpRunner,
        inputs: object,
        tactic: object,
        tuning_config: OpConfig,
        **kwargs: object,
    ) -> object:
        stage = stage_of(self, self._dist, call_roll=False)
        if stage is None:
            return profile_single_kernel(self, runner, inputs, tactic, tuning_config, **kwargs)
        progress = stage.peers.progress
        with progress.at(f"tactic {tactic}"):
            try:
                return profile_single_kernel(self, runner, inputs, tactic, tuning_config, **kwargs)
            except Exception as error:
                if tuning_config.distributed_tuning_strategy.name == "MERGE":
                    progress.failures[str(progress)] = repr(error)[:200]
                raise

    return wrapper


ON_FORMING.append(_start)

WATCHDOG = Fix(
    name="watchdog",
    only_reports=True,
    summary="names the op, profile, tactic and missing ranks when tuning stands still",
    module=TUNER_MODULE,
    wraps=(
        Wrap("AutoTuner", "_profile_runners", _mark_profile),
        Wrap("AutoTuner", "_profile_single_kernel", _mark_tactic),
    ),
    relies_on=(),
    judge=judge_tuner,
)

WATCHDOG_ABORT = Fix(
    name="watchdog-abort",
    summary="the watchdog ends the process after its report",
    module=TUNER_MODULE,
    wraps=(),
    relies_on=(),
    judge=judge_tuner,
    needs=(WATCHDOG.name,),
    opt_in=True,
)
