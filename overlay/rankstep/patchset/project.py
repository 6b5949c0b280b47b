"""What an engine's folder tells `rankstep patches`, in its `patches.py`."""

from __future__ import annotations

from dataclasses import dataclass

from rankstep import registry


@dataclass(frozen=True)
class Project:
    """The conventions of one upstream project."""

    title: str
    version_file: str
    # Otherwise a series is named after a commit, and the newest that fits is taken.
    series_for_each_release: bool
    # What a series with this `{base}` has run on.
    measured_on: str
    stress_options: str
    # Of a pull request, with `{why}`, `{what}`, `{result}`, `{related}` and `{limits}`.
    template: str
    # What leads in the command of a regression test.
    about_test: str = "The regression test:"
    # How that test was run on this `{base}`, which was built from `{commit}`.
    test_ran_on: str = "On {commit}:"
    # The lines of a commit message above its sign-off.
    trailers: tuple[str, ...] = ()


def load_project(engine: str) -> Project:
    project: Project = registry.load(engine, "patches").PROJECT
    return project
