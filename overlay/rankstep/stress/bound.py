"""What a run without a hang proves."""

from __future__ import annotations

import math


def hang_rate_bound(clean_cycles: int) -> float:
    """The rate for each cycle above which so many clean ones in a row have a chance below 5%."""
    return -math.expm1(math.log(0.05) / clean_cycles) if clean_cycles else 1.0


def describe_bound(clean_cycles: int) -> str:
    rate = f"{100 * hang_rate_bound(clean_cycles):.2g}%"
    cycles = f"{clean_cycles:,} cycle{'s' * (clean_cycles != 1)}"
    return f"no hang in {cycles}: the hang rate is below {rate} a cycle, at 95% confidence"
