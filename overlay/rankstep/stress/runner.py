"""Runs each arm's scenarios and watches them from outside the cluster, which may be stuck."""

from __future__ import annotations

import itertools
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankstep.engines.vllm.exposure import stock_statuses
from rankstep.errors import ExitStatus, UsageError
from rankstep.exposure import Status
from rankstep.stress.arms import RECORDS, await_diagnosis
from rankstep.stress.checker import Checker
from rankstep.stress.display import Display
from rankstep.stress.history import Reader, Writer
from rankstep.stress.options import Options, replay_command
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.verdict import conclude
from rankstep.stress.vllm.cpu.cluster import Cluster
from rankstep.stress.vllm.differential.check import run_differential
from rankstep.stress.vllm.hang import HangWatch, describe_waits
from rankstep.stress.vllm.plan import Step, parse_plan, shrink, write_plan
from rankstep.stress.vllm.scenarios import RUNNABLE
from rankstep.stress.vllm.scenarios.differential import DIFFERENTIAL
from rankstep.stress.vllm.scenarios.scenario import Scenario

START_SECONDS = 300
_POLL_SECONDS = 0.1
_CYCLES_PER_TRIAL = 5


def run_stress(options: Options, folder: RunFolder, display: Display) -> ExitStatus:
    return run_arms(
        folder, lambda arm: _run_arm(arm, folder, display), _known_to_fail_on_stock(options)
    )


def run_arms(
    folder: RunFolder, run_arm: Callable[[str], None], known_to_fail: Collection[str]
) -> ExitStatus:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for arm in folder.options.arms:
            run_arm(arm)
    except KeyboardInterrupt:
        return folder.finish(ExitStatus.INTERRUPTED, "interrupted")
    except UsageError as error:
        return folder.finish(ExitStatus.BAD_USAGE, str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    compare = len(folder.options.arms) > 1
    return folder.finish(*conclude(folder.results, compare=compare, known_to_fail=known_to_fail))


def _known_to_fail_on_stock(options: Options) -> list[str]:
    exposed = [name for name, status in stock_statuses().items() if status is Status.EXPOSED]
    return [
        name
        for name in exposed
        if options.async_scheduling or not RUNNABLE[name].needs_async_scheduling
    ]


def _run_arm(arm: str, folder: RunFolder, display: Display) -> None:
    """Scenarios share a set of engines until one fails: after that they cannot be trusted."""
    options = folder.options
    by_layout = defaultdict(list)
    for name in options.scenarios:
        by_layout[RUNNABLE[name].layout(options)].append(RUNNABLE[name])
    first = next(iter(by_layout))
    display.starting(arm, first, folder.environment["vllm"])
    with closing(Cluster(folder.new_arm_folder(arm), arm, options, first)) as cluster:
        bench = _Bench(arm, cluster, folder, display)
        for scenario in itertools.chain(*by_layout.values()):
            if scenario is DIFFERENTIAL:
                folder.add(run_differential(bench.run, arm, options, folder.path))
                display.finished(folder.results[-1])
                continue
            checker = Checker()
            try:
                bench.run(scenario, scenario.name, checker)
            finally:
                if checker.begin:
                    folder.add(checker.result())
            display.finished(folder.results[-1])
            if folder.results[-1].verdict.failed and scenario.replay and checker.plan:
                folder.add_replay(bench.shrink(scenario, checker.plan))


class _Bench:
    """One arm's cluster, started afresh whenever it is spent or has the wrong layout."""

    def __init__(self, arm: str, cluster: Cluster, folder: RunFolder, display: Display) -> None:
        self._arm, self._cluster, self._folder, self._display = arm, cluster, folder, display
        self._spent = False

    def run(self, scenario: Scenario, name: str, checker: Checker, **changes: Any) -> None:
        options = replace(self._folder.options, **changes)
        layout = scenario.layout(options)
        if self._spent or layout != self._cluster.layout:
            self._display.starting(self._arm, layout, self._folder.environment["vllm"])
            self._cluster.restart(layout)
        path = self._folder.new_history(self._arm, name)
        self._cluster.run(scenario.name, path, **changes)
        _follow(self._cluster, path, checker, self._display, options)
        self._spent = scenario.kills_group or checker.result().verdict.failed

    def shrink(self, scenario: Scenario, steps: str) -> str:
        """Returns the command that replays the fewest steps which were seen to fail."""
        options, numbers = self._folder.options, itertools.count(1)

        def fails(plan: list[Step]) -> bool:
            name = f"{scenario.name}/trial-{next(numbers)}"
            changes = {"plan": write_plan(plan), "cycles": _CYCLES_PER_TRIAL, "seconds": None}
            self.run(scenario, name, Checker(), **changes)
            return self._spent

        shortest = write_plan(shrink(parse_plan(steps), fails, options.shrink_trials))
        return replay_command(scenario.name, self._arm, replace(options, plan=shortest))


def _follow(
    cluster: Cluster, path: Path, checker: Checker, display: Display, options: Options
) -> None:
    watch = HangWatch()
    starting = 0.0
    with closing(Reader(path)) as reader, closing(Writer(path)) as writer:
        while True:
            # Asked before reading, so that a dead cluster's last events still count.
            alive = cluster.alive()
            for event in reader.new_events():
                checker.feed(event)
                watch.feed(event)
            if checker.ending:
                return
            if not checker.begin:
                starting += _POLL_SECONDS
                if not alive:
                    raise UsageError(f"vLLM failed to start: {cluster.cause_of_death()}")
                if starting > START_SECONDS:
                    raise UsageError(f"vLLM did not start in {START_SECONDS} s; see {cluster.log}")
            elif not checker.begin["kills"] and (lost := cluster.lost(checker.begin["processes"])):
                writer.record("died", error=f"{', '.join(lost)} ended; {cluster.cause_of_death()}")
            elif not alive:
                writer.record("died", error=f"the front end ended; {cluster.cause_of_death()}")
            elif watch.hung:
                stacks = cluster.dump_stacks(checker.begin["processes"], path.parent / "stacks.txt")
                waits = describe_waits(checker, stacks, watch.spinning)
                records, more = cluster.log.with_name(RECORDS), {}
                if options.record:
                    more = await_diagnosis(records, watch.seconds_since_progress + 0.3)
                writer.record("hang", waits=waits, **more)
            else:
                scenario = RUNNABLE[checker.begin["scenario"]]
                planned = scenario.planned_cycles(options)
                display.running(checker.begin["arm"], scenario.name, checker.cycles, planned)
            # Counted, not read from a clock, so that a suspended machine is not taken for a hang.
            time.sleep(_POLL_SECONDS)
            watch.tick(_POLL_SECONDS)
