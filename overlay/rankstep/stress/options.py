"""What a stress run was asked to do."""

from __future__ import annotations

import shlex
from dataclasses import dataclass

# An arm is the code under test: one of these, or the name of a negative control.
STOCK = "stock"
OVERLAY = "overlay"
BOTH = "stock, then the overlay"
# The overlay with this switch, for `rankstep bench`.
FAST_PAUSE = "fast-pause"
MAX_RANKS = 8
MAX_TP = 2
MAX_PP = 2
DEFAULT_SHRINK_TRIALS = 16


@dataclass(frozen=True)
class Options:
    scenarios: tuple[str, ...]
    arms: tuple[str, ...]
    dp: int = 2
    seed: int = 0
    cycles: int | None = None
    seconds: float | None = None
    async_scheduling: bool = True
    start_method: str = "fork"
    # None leaves the choice to each scenario.
    topology: str | None = None
    tp: int = 1
    # The steps that `explore` repeats instead of drawing its own.
    plan: str | None = None
    shrink_trials: int = DEFAULT_SHRINK_TRIALS
    target: str = "vllm"
    model: str | None = None
    # Whether the ranks keep records, and `diagnose` is asked about a hang.
    record: bool = False
    # The seconds after which a real engine counts as hung. None leaves that to the target.
    timeout: float | None = None
    pp: int = 1
    # What each forward of the CPU worker takes on top of its work.
    forward_ms: int = 0
    # The number of the first cycle, for a scenario that goes on where another cluster stopped.
    first_cycle: int = 1


def replay_command(scenario: str, arm: str, options: Options) -> str:
    words = ["rankstep", "stress", scenario]
    flags = {OVERLAY: [], STOCK: ["--stock"], BOTH: ["--compare"]}
    words += flags.get(arm, ["--control", arm])
    words += [] if options.async_scheduling else ["--no-async-scheduling"]
    defaults = Options((), ())
    for name in ("topology", "dp", "tp", "pp", "forward_ms", "start_method", "plan"):
        if (value := getattr(options, name)) != getattr(defaults, name):
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join([*words, "--shrink", "0"])
