"""Which patches a package's files hold, however they got there. It needs no git."""

from __future__ import annotations

import functools
from pathlib import Path

from rankstep.patchset.series import Patch, Series, all_series


def present_patches(package: Path, name: str) -> list[Patch]:
    read = _Files(package)
    found = (_present(series, read) for series in all_series() if series.package == name)
    return max(found, key=len, default=[])


def present_of(series: Series, package: Path) -> list[Patch]:
    return _present(series, _Files(package))


class _Files:
    """The texts of a package's files, each read once."""

    def __init__(self, package: Path) -> None:
        self._package = package
        self.text = functools.cache(self._read)

    def _read(self, file: str) -> str:
        try:
            return (self._package / file.partition("/")[2]).read_text("utf-8")
        except (OSError, ValueError):
            return ""


def _present(series: Series, files: _Files) -> list[Patch]:
    """Takes them out again in memory, the last one first, since it may cover an earlier's lines."""
    texts: dict[str, str] = {}
    found: list[Patch] = []
    for patch in series.patches[::-1]:
        without = dict(texts)
        for hunk in (h for h in patch.hunks if h.file.startswith(f"{series.package}/")):
            text = without.get(hunk.file) or files.text(hunk.file)
            if hunk.after not in text:
                break
            without[hunk.file] = text.replace(hunk.after, hunk.before, 1)
        else:
            texts = without
            found.insert(0, patch)
    return found
