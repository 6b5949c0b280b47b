"""Makes a branch for each pull request. The working tree, the index and HEAD stay as they are."""

from __future__ import annotations

import tempfile
from pathlib import Path

from rankstep.errors import UsageError
from rankstep.patchset.git import GitFailed, git
from rankstep.patchset.project import load_project
from rankstep.patchset.pull_request import describe
from rankstep.patchset.series import Patch, Series
from rankstep.patchset.transaction import obstacle
from rankstep.patchset.tree import DoesNotApply, Tree


def stage(tree: Tree, series: Series, out: Path | None) -> dict[str, Path]:
    """Returns each branch with the file of its description."""
    if not tree.is_checkout:
        raise UsageError(f"{tree.root} is no git checkout; name your clone of the project")
    if reason := obstacle(tree, series):
        raise UsageError(reason)
    identity = _identity(tree)
    branches = {f"rankstep/{patch.name}": patch for patch in series.patches}
    existing = git(tree.root, "branch", "--list", "--format=%(refname:short)", *branches)
    if existing:
        raise UsageError(f"the branch {existing.split()[0]} exists; delete or rename it first")
    tips: dict[tuple[str, ...], str] = {(): git(tree.root, "rev-parse", "HEAD")}
    updates = ""
    for branch, patch in branches.items():
        chain: tuple[str, ...] = ()
        for link in series.with_requirements(patch):
            parent, chain = tips[chain], (*chain, link.name)
            tips[chain] = tips.get(chain) or _commit(tree, series, link, parent, identity)
        updates += f"create refs/heads/{branch} {tips[chain]}\n"
    folder = out.expanduser() if out else tree.backups.with_name("rankstep-pull-requests")
    folder.mkdir(parents=True, exist_ok=True)
    files = {branch: folder / f"{patch.name}.md" for branch, patch in branches.items()}
    for branch, patch in branches.items():
        files[branch].write_text(describe(series, patch), "utf-8")
    # One transaction: all branches, or none.
    git(tree.root, "update-ref", "--stdin", stdin=updates)
    return files


def _identity(tree: Tree) -> str:
    try:
        identity = git(tree.root, "-c", "user.useConfigOnly=true", "var", "GIT_COMMITTER_IDENT")
    except GitFailed:
        raise UsageError(
            "git has no identity to sign off with; set user.name and user.email"
        ) from None
    return identity.rsplit(" ", 2)[0]


def _commit(tree: Tree, series: Series, patch: Patch, parent: str, identity: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        index = f"{scratch}/index"
        git(tree.root, "read-tree", parent, GIT_INDEX_FILE=index)
        try:
            git(tree.root, "apply", "--cached", patch.path, GIT_INDEX_FILE=index)
        except GitFailed as error:
            raise DoesNotApply(series, patch, tree, error) from None
        content = git(tree.root, "write-tree", GIT_INDEX_FILE=index)
    trailers = "\n".join([*load_project(series.project).trailers, f"Signed-off-by: {identity}"])
    message = f"{patch.subject}\n\n{patch.description}\n\n{trailers}\n"
    return git(tree.root, "commit-tree", content, "-p", parent, stdin=message)
