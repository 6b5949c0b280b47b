"""Runs each arm's scenarios and watches them from outside the cluster, which may be stuck."""

from __future__ import annotations

import signal
import time
from contextlib import closing
from pathlib import Path

from rankstep.errors import ExitStatus, UsageError
from rankstep.exposure import Status, stock_statuses
from rankstep.stress.checker import Checker
from rankstep.stress.cpu.cluster import Cluster
from rankstep.stress.display import Display
from rankstep.stress.hang import HangWatch, describe_waits
from rankstep.stress.history import Reader, Writer
from rankstep.stress.options import Options
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.scenarios import SCENARIOS
from rankstep.stress.verdict import conclude

START_SECONDS = 300
_POLL_SECONDS = 0.1


def run_stress(options: Options, folder: RunFolder, display: Display) -> ExitStatus:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for arm in options.arms:
            _run_arm(arm, folder, display)
    except KeyboardInterrupt:
        return folder.finish(ExitStatus.INTERRUPTED, "interrupted")
    except UsageError as error:
        return folder.finish(ExitStatus.BAD_USAGE, str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    compare = len(options.arms) > 1
    known_to_fail = _known_to_fail_on_stock(options)
    return folder.finish(*conclude(folder.results, compare=compare, known_to_fail=known_to_fail))


def _known_to_fail_on_stock(options: Options) -> list[str]:
    exposed = [name for name, status in stock_statuses().items() if status is Status.EXPOSED]
    return [
        name
        for name in exposed
        if options.async_scheduling or not SCENARIOS[name].needs_async_scheduling
    ]


def _run_arm(arm: str, folder: RunFolder, display: Display) -> None:
    """Scenarios share a set of engines until one fails: after that they cannot be trusted."""
    options = folder.options
    display.starting(arm, options.dp, folder.environment["vllm"])
    with closing(Cluster(folder.new_arm_folder(arm), arm, options)) as cluster:
        for index, name in enumerate(options.scenarios):
            if index and folder.results[-1].verdict.failed:
                display.starting(arm, options.dp, folder.environment["vllm"])
                cluster.restart()
            path = folder.new_history(arm, name)
            checker = Checker()
            try:
                cluster.run(name, path)
                _follow(cluster, path, checker, display, options)
            finally:
                if checker.begin:
                    folder.add(checker.result())
            display.finished(folder.results[-1])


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
            elif lost := cluster.lost(checker.begin["processes"]):
                writer.record("died", error=f"{', '.join(lost)} ended; {cluster.cause_of_death()}")
            elif watch.hung:
                stacks = cluster.dump_stacks(checker.begin["processes"], path.parent / "stacks.txt")
                writer.record("hang", waits=describe_waits(checker, stacks, watch.spinning))
            else:
                scenario = SCENARIOS[checker.begin["scenario"]]
                planned = scenario.planned_cycles(options)
                display.running(checker.begin["arm"], scenario.name, checker.cycles, planned)
            # Counted, not read from a clock, so that a suspended machine is not taken for a hang.
            time.sleep(_POLL_SECONDS)
            watch.tick(_POLL_SECONDS)
