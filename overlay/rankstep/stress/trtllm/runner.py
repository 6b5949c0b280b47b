"""Runs each arm's warm-ups, and watches them from outside the ranks."""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from rankstep.stress import history
from rankstep.stress.arms import RECORDS, await_diagnosis
from rankstep.stress.display import Display
from rankstep.stress.options import OVERLAY
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.trtllm.checker import TunerChecker
from rankstep.stress.trtllm.ranks import PEER_TIMEOUT, WATCHDOG_SECONDS, Ranks
from rankstep.stress.trtllm.scenarios import RUNNABLE, Scenario
from rankstep.stress.trtllm.subject import Subject

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 3
_WAITS = {
    "_hit_on_all_ranks": "the vote on the cache hit",
    "voting": "the vote on the cache hit",
    "_maybe_sync_cache_data": "the exchange of the cache",
    "cache_pp_recv": "the earlier stage's cache",
    "all_reduce": "an all-reduce",
    "tp_barrier": "a barrier",
    "time_of": "a barrier",
    "pure_profile": "a barrier",
    "gather_token_counts": "the model's allgather",
}


def run_arm(arm: str, folder: RunFolder, display: Display, subject: Subject) -> None:
    """Scenarios share a set of ranks until one does not end cleanly."""
    by_setup = defaultdict(list)
    for scenario in map(RUNNABLE.__getitem__, folder.options.scenarios):
        setup = scenario.grid_for(folder.options), scenario.rank_without_overlay
        by_setup[setup].append(scenario)
    arm_folder = folder.new_arm_folder(arm)
    for setup, scenarios in by_setup.items():
        while scenarios:
            display.launching(arm, f"{subject.label} ({setup[0]})")
            with closing(Ranks(arm_folder, arm, subject, *setup, folder.options.record)) as ranks:
                ranks.wait_until_ready()
                while scenarios and _run(scenarios.pop(0), arm, ranks, folder, display, subject):
                    pass


def _run(
    scenario: Scenario,
    arm: str,
    ranks: Ranks,
    folder: RunFolder,
    display: Display,
    subject: Subject,
) -> bool:
    """Returns whether the ranks are fit for another scenario."""
    options, path = folder.options, folder.new_history(arm, scenario.name)
    planned = scenario.planned_cycles(options)
    # The overlay's own waits are longer than the silence that shows a hang on stock.
    own_wait = PEER_TIMEOUT if scenario.must_say else WATCHDOG_SECONDS
    limit, quiet = _QUIET_SECONDS + own_wait * (arm == OVERLAY), 0.0
    with ExitStack() as stack:
        writer = stack.enter_context(closing(history.Writer(path)))
        reader = stack.enter_context(closing(history.Reader(path)))
        writer.record(
            "begin",
            format=history.FORMAT,
            target="trtllm",
            scenario=scenario.name,
            arm=arm,
            seed=options.seed,
            grid=asdict(ranks.setup[0]),
            tested=subject.label,
            processes=ranks.processes,
        )
        checker = TunerChecker(next(reader.new_events()))
        stack.callback(lambda: folder.add(checker.result()))
        until = options.seconds and time.time() + options.seconds
        ranks.order(
            scenario=scenario.name,
            history=str(path),
            seed=options.seed,
            cycles=planned,
            until=until,
        )
        while True:
            alive = ranks.alive()
            for event in reader.new_events():
                checker.feed(event)
                quiet = 0
            if checker.ending:
                break
            if len(checker.done) + len(checker.errors) == len(ranks.processes):
                writer.record("end", said=_said(ranks))
            elif not alive:
                writer.record("died", error=ranks.cause_of_death(), said=_said(ranks))
            elif quiet >= limit:
                records = ranks.log.with_name(RECORDS)
                more = await_diagnosis(records, quiet) if options.record else {}
                writer.record("hang", waits=_waits(checker, ranks, path), said=_said(ranks), **more)
            display.running(arm, scenario.name, checker.cycles, planned)
            time.sleep(_POLL_SECONDS)
            quiet += _POLL_SECONDS
    display.finished(folder.results[-1])
    return checker.ending["kind"] == "end" and not checker.errors


def _said(ranks: Ranks) -> list[str]:
    lines = [line.partition("]: ")[2] or line for line in ranks.said().splitlines()]
    starts = ("watchdog:", "  rank ", "the autotuner stays stock")
    return list(dict.fromkeys(line.strip() for line in lines if line.startswith(starts)))[:24]


def _waits(checker: TunerChecker, ranks: Ranks, path: Path) -> list[str]:
    lines = []
    for rank, stack in ranks.dump_stacks(path.with_name("stacks.txt")).items():
        frames = [line.rpartition(" in ")[2] for line in stack.splitlines()]
        what = next((_WAITS[frame] for frame in frames if frame in _WAITS), "its peers")
        if rank not in checker.errors:
            lines.append(f"rank {rank} waits for {what} in {checker.places.get(rank, 'its start')}")
    return lines
