#!/usr/bin/env python3
"""Reads releases.txt. As a command, prints the releases on which the tests run clusters."""

from __future__ import annotations

from pathlib import Path

LIST = Path(__file__).with_name("releases.txt")


def _rows() -> list[list[str]]:
    lines = LIST.read_text(encoding="utf-8-sig").lower().splitlines()
    return [words for line in lines if (words := line.partition("#")[0].split())]


def every_release() -> list[str]:
    return [row[0] for row in _rows()]


def tested_in_ci() -> list[str]:
    return [row[0] for row in _rows() if "ci" in row[1:]]


def minor_of(release: str) -> str:
    return ".".join(release.split(".")[:2])


def as_numbers(release: str) -> list[int]:
    return [int(part) for part in release.split(".") if part.isdigit()]


def last_of_each_minor() -> list[str]:
    return list({minor_of(release): release for release in every_release()}.values())


if __name__ == "__main__":
    print(*tested_in_ci())
