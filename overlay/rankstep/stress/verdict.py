"""What a scenario showed, and what the results of a run add up to."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum

from rankstep.errors import ExitStatus
from rankstep.stress.options import STOCK


class Verdict(str, Enum):
    HOLDS = "holds"
    HANG = "hang"
    VIOLATION = "violation"
    INCONCLUSIVE = "inconclusive"

    @property
    def failed(self) -> bool:
        return self in (Verdict.HANG, Verdict.VIOLATION)


@dataclass(frozen=True)
class Result:
    scenario: str
    arm: str
    verdict: Verdict
    findings: list[str]
    cycles: int
    races: dict[str, int]
    requests: dict[str, int]
    tokens_checked: int
    seconds: float
    # The fixes that were active in some process of the cluster.
    fixes: list[str]
    layout: str = ""
    control_calls: int = 0
    # For a failed `explore`: the command that repeats the fewest steps found to fail.
    replay: str | None = None
    # What ran in the place of the engine, or its version.
    tested: str = ""
    # How a scenario held, if not by passing: a named error, or the watchdog's report.
    outcome: str = ""
    tactics_checked: int = 0
    # The hazard that `diagnose` named, if the ranks kept records.
    diagnosed: str | None = None


def conclude(
    results: Sequence[Result], *, compare: bool, known_to_fail: Collection[str]
) -> tuple[ExitStatus, str]:
    baseline = [r for r in results if compare and r.arm == STOCK]
    judged = [r for r in results if r not in baseline]
    arm = judged[0].arm
    if failed := [r.scenario for r in judged if r.verdict.failed]:
        return ExitStatus.FAILS, f"{arm} fails {', '.join(failed)}"
    if unproven := [r.scenario for r in judged if r.verdict is Verdict.INCONCLUSIVE]:
        return ExitStatus.INCONCLUSIVE, f"inconclusive: {', '.join(unproven)} proved nothing"
    stock_failed = [r.scenario for r in baseline if r.verdict.failed]
    missed = [r.scenario for r in baseline if r.scenario in known_to_fail and not r.verdict.failed]
    if missed:
        return ExitStatus.INCONCLUSIVE, f"inconclusive: stock did not fail {', '.join(missed)}"
    if stock_failed:
        return ExitStatus.HOLDS, f"stock fails {', '.join(stock_failed)}; the overlay holds"
    return ExitStatus.HOLDS, "stock and the overlay both hold" if compare else f"{arm} holds"
