"""Sets of ranks as short text, such as `0-3,8`."""

from __future__ import annotations

import re
from collections.abc import Iterable


def runs_of(numbers: Iterable[int]) -> list[str]:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]


def write_numbers(numbers: Iterable[int]) -> str:
    return ",".join(runs_of(numbers))


def read_runs(text: str) -> list[range]:
    found = re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", text)
    return [range(int(first), int(last or first) + 1) for first, last in found]
