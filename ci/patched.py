"""A release with its series applied, beside the stock one, and the files that its sdist adds."""

from __future__ import annotations

import re
import subprocess
import sys
import tarfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "overlay"))

from rankstep.patchset.series import Series, all_series
from rankstep.patchset.transaction import apply
from rankstep.patchset.tree import Tree
from sources import link_to, source_folder

_FROM_SDIST = re.compile(r"[^/]+/(pyproject\.toml|tests/v1/distributed/test_async_llm_dp\.py)")


def vllm_series() -> list[Series]:
    return [series for series in all_series() if series.project == "vllm"]


def patched_copy(series: Series, package: Path, root: Path) -> Path:
    """Made of links, so that it is quick. Returns the package; put `root` on the path."""
    root.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-rs", str(package.resolve()), str(root / "vllm")], check=True)
    apply(Tree(root, "vllm"), series)
    return root / "vllm"


def sdist_files(release: str) -> Path:
    """Its ruff settings and its DP pause tests."""
    folder = source_folder(release).with_name("sdist")
    if not folder.exists():
        draft = folder.with_suffix(".draft")
        with (
            urllib.request.urlopen(link_to(release, ".tar.gz"), timeout=120) as download,
            tarfile.open(fileobj=download, mode="r|gz") as archive,
        ):
            for member in archive:
                if (wanted := _FROM_SDIST.fullmatch(member.name)) and member.isfile():
                    (draft / wanted[1]).parent.mkdir(parents=True, exist_ok=True)
                    (draft / wanted[1]).write_bytes(archive.extractfile(member).read())  # type: ignore[union-attr]
        draft.rename(folder)
    return folder


if __name__ == "__main__":
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sdist_files, [series.base for series in vllm_series()]))
