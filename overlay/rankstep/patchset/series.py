"""The series under `patches/`, and the headers and hunks of their patches."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rankstep.registry import PACKAGES

_PACKAGE_PARENT = Path(__file__).resolve().parent.parent.parent
# In a checkout they lie at its top, and a wheel puts them beside the package.
ROOT = _PACKAGE_PARENT / ("../patches" if _PACKAGE_PARENT.name == "overlay" else "rankstep_patches")
_HEADER = re.compile(r"^([A-Z][A-Za-z-]+): (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Hunk:
    """One stretch of a file, before and after a patch."""

    file: str
    before: str
    after: str


@dataclass(frozen=True)
class Patch:
    """One patch file, parsed."""

    path: Path
    subject: str
    description: str
    headers: dict[str, str]
    hunks: tuple[Hunk, ...]

    @property
    def name(self) -> str:
        return self.path.stem.lstrip("0123456789-")

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(hunk.file for hunk in self.hunks))

    @property
    def tests(self) -> list[str]:
        return [file for file in self.files if file.startswith("tests/")]

    def listed(self, header: str) -> list[str]:
        return self.headers.get(header, "").replace(",", " ").split()


@dataclass(frozen=True)
class Series:
    """The patches for one release of a project, in order."""

    project: str
    base: str
    patches: tuple[Patch, ...]

    @property
    def name(self) -> str:
        return f"{self.project}/{self.base}"

    @property
    def package(self) -> str:
        return PACKAGES[self.project]

    def with_requirements(self, patch: Patch) -> list[Patch]:
        names = {patch.name}
        for earlier in self.patches[::-1]:
            names.update(earlier.listed("Requires") * (earlier.name in names))
        return [each for each in self.patches if each.name in names]


def all_series() -> list[Series]:
    """Each project's, oldest first."""
    files = sorted(ROOT.glob("*/*/series"), key=lambda file: _in_release_order(file.parent))
    return [read_series(file.parent) for file in files]


def read_series(folder: Path) -> Series:
    lines = [line.strip() for line in (folder / "series").read_text("utf-8-sig").splitlines()]
    paths = [os.path.normpath(folder / line) for line in lines if line and line[0] != "#"]
    return Series(folder.parent.name, folder.name, tuple(_read_patch(Path(p)) for p in paths))


def _in_release_order(folder: Path) -> tuple[str, list[int]]:
    return folder.parent.name, [int(number) for number in re.findall(r"\d+", folder.name)]


@functools.cache
def _read_patch(path: Path) -> Patch:
    message, _, diff = path.read_text("utf-8").partition("\n---\n")
    mail, _, body = message.partition("\n\n")
    description, _, headers = body.rpartition("\n\n")
    subject = " ".join(mail.partition("\nSubject: ")[2].split())
    hunks = []
    for section in diff.split("\ndiff --git ")[1:]:
        file = section.partition("\n+++ b/")[2].partition("\n")[0]
        for hunk in section.split("\n@@ ")[1:]:
            lines = hunk.rstrip("\n").split("\n")[1:]
            before, after = (
                "".join(f"{line[1:]}\n" for line in lines if line[:1] != left_out)
                for left_out in "+-"
            )
            hunks.append(Hunk(file, before, after))
    return Patch(path, subject, description, dict(_HEADER.findall(headers)), tuple(hunks))
