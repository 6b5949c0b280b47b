"""Runs each arm's scenarios on a target, and watches them from outside, since it may be stuck."""

from __future__ import annotations

import signal
import tempfile
from collections.abc import Hashable
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankstep.errors import ExitStatus, UsageError
from rankstep.stress.display import Display, progress_display
from rankstep.stress.history import Reader, Writer
from rankstep.stress.options import Options
from rankstep.stress.run_folder import RunFolder
from rankstep.stress.target import Feature, Target, Watch
from rankstep.stress.verdict import Result, conclude

_POLL_SECONDS = 0.1


class Stop(Exception):
    """Ends a run early, with an exit status and a conclusion."""


class Guide:
    """Hears of a run's course, and may raise `Stop`."""

    def before_arm(self, arm: str, display: Display) -> None: ...

    def after_scenario(self, result: Result, display: Display) -> None: ...


def run_arms(target: Target, folder: RunFolder, guide: Guide | None = None) -> ExitStatus:
    guide = guide or Guide()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_display() as display:
            for arm in folder.options.arms:
                guide.before_arm(arm, display)
                ArmRunner(target, arm, folder, display).run(guide)
    except Stop as stop:
        return folder.finish(*stop.args)
    except KeyboardInterrupt:
        return folder.finish(ExitStatus.INTERRUPTED, "interrupted")
    except UsageError as error:
        return folder.finish(ExitStatus.BAD_USAGE, str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)
    compare, known = len(folder.options.arms) > 1, target.known_to_fail
    return folder.finish(*conclude(folder.results, compare=compare, known_to_fail=known))


class ArmRunner:
    """One arm of a run. Its scenarios share processes until those are spent or do not suit."""

    def __init__(self, target: Target, arm: str, folder: RunFolder, display: Display) -> None:
        self.arm, self.folder, self.display, self.options = arm, folder, display, folder.options
        self.arm_folder = folder.new_arm_folder(arm)
        self._target = target
        self._setup: Hashable = None
        self._session = target.open(self)

    def run(self, guide: Guide) -> None:
        setup_for, scenarios = self._target.setup_for, self.options.scenarios
        setups = list(map(setup_for, scenarios))
        try:
            for scenario in sorted(scenarios, key=lambda name: setups.index(setup_for(name))):
                if self._session.spent and Feature.RESTARTS not in self._target.offers:
                    break
                self._session.conduct(scenario, self)
                guide.after_scenario(self.folder.results[-1], self.display)
        finally:
            self._session.stop()

    def options_for(self, scenario: str) -> Options:
        keeps_length = scenario in self.options.at_own_length
        return replace(self.options, cycles=None, seconds=None) if keeps_length else self.options

    def judge(self, scenario: str) -> Result:
        """Run a scenario whose one history is its result, even if it is cut short."""
        self.watch(scenario, scenario, is_result=True)
        self.display.finished(self.folder.results[-1])
        return self.folder.results[-1]

    def add(self, result: Result) -> None:
        self.folder.add(result)
        self.display.finished(result)

    def watch(
        self, scenario: str, place: str | None, *, is_result: bool = False, **changes: Any
    ) -> None:
        """Run a scenario with changed options. Its history is kept at `place`, if there is one."""
        setup = self._target.setup_for(scenario)
        if self._session.spent or setup != self._setup:
            self._session.start(scenario)
            self._setup = setup
        with ExitStack() as stack:
            if place:
                path = self.folder.new_history(self.arm, place)
            else:
                path = Path(stack.enter_context(tempfile.NamedTemporaryFile()).name)
            options = replace(self.options_for(scenario), **changes)
            watch = stack.enter_context(self._session.begin(scenario, path, options))
            try:
                self._follow(watch, path)
            finally:
                if is_result and watch.checker.begin:
                    self.folder.add(watch.checker.result())

    def _follow(self, watch: Watch, path: Path) -> None:
        checker = watch.checker
        with closing(Reader(path)) as reader, closing(Writer(path)) as writer:
            while not watch.cut_short:
                # Asked before reading, so that the last events of the dead still count.
                alive = self._session.alive()
                for event in reader.new_events():
                    checker.feed(event)
                    watch.silence.feed(event)
                if checker.ending:
                    return
                if checker.begin:
                    self.display.running(
                        self.arm, watch.title, checker.cycles, watch.planned_cycles
                    )
                if ending := watch.notice(alive):
                    writer.record(**ending)
                elif not watch.cut_short:
                    self._session.wait(_POLL_SECONDS)
                    watch.silence.tick(_POLL_SECONDS)
