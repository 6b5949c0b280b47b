"""A scenario that takes several clusters, and its one result."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from rankstep.stress.options import Options
from rankstep.stress.verdict import Result, Verdict
from rankstep.stress.vllm.checker import Checker
from rankstep.stress.vllm.plan import replay_command
from rankstep.stress.vllm.scenarios.scenario import Scenario


def run_in_parts(
    run: Callable[..., Checker], scenario: Scenario, arm: str, options: Options
) -> Result:
    """After a cycle that has killed the group, a new cluster goes on with the next."""
    parts, done, began = list[Result](), 0, time.monotonic()
    planned = scenario.planned_cycles(options)
    while done < planned if planned else time.monotonic() - began < (options.seconds or 0):
        place = scenario.name + f"/from-{done + 1}" * bool(done)
        checker = run(scenario.name, place, first_cycle=done + 1, cycles=planned and planned - done)
        parts.append(part := checker.result())
        if part.verdict is not Verdict.HOLDS:
            replay = replay_command(
                scenario.name, arm, replace(options, plan=checker.plan or checker.last_plan)
            )
            return add_up(parts, part.verdict, part.findings, replay=replay)
        done += part.cycles
    return add_up(parts, Verdict.HOLDS, [])


def add_up(parts: list[Result], verdict: Verdict, findings: list[str], **more: object) -> Result:
    totals = {
        name: sum(getattr(part, name) for part in parts)
        for name in ("cycles", "tokens_checked", "seconds", "control_calls")
    } | {
        name: dict(sum((Counter(getattr(part, name)) for part in parts), Counter[str]()))
        for name in ("races", "requests")
    }
    whole = replace(parts[0], verdict=verdict, findings=findings)
    return replace(whole, **totals | more)  # type: ignore[arg-type]
