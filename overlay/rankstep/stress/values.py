"""Parsers for the values of options."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

MAX_SECONDS = 24 * 3600
MAX_MEGABYTES = 4_000_000
MAX_SIZE = 4096
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600}


def integer(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"\d{1,20}", text.strip()) and lowest <= int(text) <= highest:
            return int(text)
        raise argparse.ArgumentTypeError(
            f"must be a whole number from {lowest} to {highest}, not {text!r}"
        )

    return parse


def megabytes(text: str) -> float:
    if re.fullmatch(r"\d{1,7}(\.\d+)?", text.strip()) and 0 < float(text) <= MAX_MEGABYTES:
        return float(text)
    raise argparse.ArgumentTypeError(f"must be above 0 and at most {MAX_MEGABYTES}, not {text!r}")


def duration(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smh]?)", text.strip().lower())
    seconds = float(match[1]) * _SECONDS_IN[match[2]] if match else 0
    if not 0 < seconds <= MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"must be like 90s or 10m, and at most 24h, not {text!r}")
    return seconds
