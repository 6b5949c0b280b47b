"""Applies and reverts a series, all or nothing.

Backups and a journal reach the disk before the first file changes, so a later command can undo a
crash. Files are replaced, never written into: they may be hard links into a package cache.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import signal
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from rankstep.errors import UsageError
from rankstep.patchset.presence import present_of
from rankstep.patchset.series import Series
from rankstep.patchset.tree import Refusal, Tree
from rankstep.typed_json import build

FORMAT = 1
_JOURNAL = "journal.json"
_DRAFT = ".rankstep-draft"


@dataclass(frozen=True)
class Journal:
    """The record of what an apply changes, from which it can be undone."""

    series: str
    # File -> its hash before, or None if it is new, and its hash after.
    files: dict[str, list[str | None]]
    new_folders: list[str]
    format: int = FORMAT

    def is_whole_in(self, tree: Tree) -> bool:
        return all(_hash_of(tree.root / file) == after for file, (_, after) in self.files.items())

    def is_outdated_in(self, tree: Tree) -> bool:
        """After an upgrade or a reinstall, its backups must not overwrite the new files."""
        # Committing the patches is no upgrade.
        if tree.is_checkout and self.is_whole_in(tree):
            return False
        return all(tree.is_as_released(file) for file, (before, _) in self.files.items() if before)


class _CutShort(Refusal):
    """A tree that an interrupted apply or revert has left half-patched."""


def read_journal(tree: Tree) -> Journal | None:
    path = tree.backups / _JOURNAL
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != FORMAT:
            raise UsageError(f"{path} has format {data['format']!r}; this rankstep reads {FORMAT}")
        journal = build(Journal, data)
        if any(len(hashes) != 2 for hashes in journal.files.values()):
            raise ValueError("a file needs two hashes")
        names = [*journal.files, *journal.new_folders]
        if any(os.path.isabs(name) or ".." in Path(name).parts for name in names):
            raise ValueError("a path leaves the tree")
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{path} is damaged ({error}); the originals lie beside it") from None
    return journal


def obstacle(tree: Tree, series: Series) -> str | None:
    if present := present_of(series, tree.package):
        some = f"{len(present)} of the patches of " * (len(present) < len(series.patches))
        return f"{tree.package} has {some}{series.name} already"
    if changed := tree.local_changes(series):
        remedy = "commit or stash that" if tree.is_checkout else "reinstall the package"
        return f"{changed[0]} has local changes; {remedy} first"
    return None


def leftovers(tree: Tree) -> list[str]:
    """The files that a series added to a package which has been replaced since."""
    journal = read_journal(tree)
    if journal is None or not journal.is_outdated_in(tree):
        return []
    return [
        file
        for file, (_, after) in journal.files.items()
        if _hash_of(tree.root / file) == after and not tree.is_as_released(file)
    ]


def rehearse(tree: Tree, series: Series) -> dict[str, bytes]:
    """Every decision of `apply`, and no change. Returns what the files would hold."""
    journal = read_journal(tree)
    if journal and not journal.is_outdated_in(tree):
        if journal.is_whole_in(tree):
            is_current = len(present_of(series, tree.package)) == len(series.patches)
            differs = journal.series == series.name and not is_current
            remedy = ", in another form; run `revert`, and then `apply`" * differs
            raise Refusal(f"{tree.package} has {journal.series} already{remedy}")
        if _to_undo(tree, journal):
            raise _CutShort("an apply or a revert was cut short; run either again")
    if reason := obstacle(tree, series):
        raise Refusal(reason)
    contents = tree.patched_files(series, leftovers(tree))
    _demand_writable(tree, list(contents))
    return contents


def apply(tree: Tree, series: Series) -> None:
    with _alone(tree):
        # A refusal comes before any change, but a half-patched tree is mended in any case.
        if earlier := read_journal(tree):
            with contextlib.suppress(_CutShort):
                rehearse(tree, series)
            _undo(tree, earlier)
        contents = rehearse(tree, series)
        journal = _plan(tree, series, contents)
        try:
            _back_up(tree, journal)
            for file, content in contents.items():
                _write(_draft_of(tree.root / file), content)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(tree.root / file, _draft_of(tree.root / file))
            for file in contents:
                _draft_of(tree.root / file).replace(tree.root / file)
        except BaseException:
            _undo(tree, journal)
            raise


def revert(tree: Tree) -> tuple[str, bool]:
    """Returns the name of the series, and whether the package still had it."""
    with _alone(tree):
        if (journal := read_journal(tree)) is None:
            raise UsageError(f"rankstep has applied nothing to {tree.package}")
        _demand_writable(tree, list(journal.files))
        had_it = not journal.is_outdated_in(tree)
        _undo(tree, journal)
        return journal.series, had_it


@contextlib.contextmanager
def _alone(tree: Tree) -> Iterator[None]:
    """Ctrl-C waits until the tree is whole again."""
    descriptor = os.open(tree.package, os.O_RDONLY)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another `rankstep patches` is at work on {tree.package}") from None
        except OSError:
            pass  # Some shared file systems have no locks.
        yield
    finally:
        os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _demand_writable(tree: Tree, files: list[str]) -> None:
    for folder in {tree.backups.parent, *((tree.root / file).parent for file in files)}:
        # The mode too, which does not bind root.
        if folder.exists() and not (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222):
            raise Refusal(f"{folder} is read-only; nothing was changed")


def _plan(tree: Tree, series: Series, contents: dict[str, bytes]) -> Journal:
    files: dict[str, list[str | None]] = {
        file: [_hash_of(tree.root / file), hashlib.sha256(content).hexdigest()]
        for file, content in contents.items()
    }
    folders = {str(folder) for file in files for folder in Path(file).parents}
    return Journal(series.name, files, sorted(f for f in folders if not (tree.root / f).exists()))


def _back_up(tree: Tree, journal: Journal) -> None:
    backups = tree.backups
    # Left by a crash before the journal was written, when nothing had changed.
    shutil.rmtree(backups, ignore_errors=True)
    backups.mkdir()
    for file, (before, _) in journal.files.items():
        if before:
            _copy(tree.root / file, backups / file)
    _write(backups / _DRAFT, json.dumps(asdict(journal), indent=2).encode())
    (backups / _DRAFT).replace(backups / _JOURNAL)
    _flush(backups)


def _to_undo(tree: Tree, journal: Journal) -> list[str]:
    if journal.is_outdated_in(tree):
        return leftovers(tree)
    backups, due = tree.backups, []
    for file, (before, after) in journal.files.items():
        if (now := _hash_of(tree.root / file)) not in (before, after):
            raise Refusal(
                f"{file} has changed since it was patched, so no file was touched. Undo that; "
                f"or, to keep all files as they are, move {backups} elsewhere"
            )
        if now != before:
            if before and not (backups / file).is_symlink() and _hash_of(backups / file) != before:
                raise Refusal(f"the backup of {file} is damaged; reinstall the package")
            due.append(file)
    return due


def _undo(tree: Tree, journal: Journal) -> None:
    backups, due = tree.backups, _to_undo(tree, journal)
    for file in due:
        if journal.files[file][0]:
            _copy(backups / file, _draft_of(tree.root / file))
    for file in due:
        if journal.files[file][0]:
            _draft_of(tree.root / file).replace(tree.root / file)
        else:
            (tree.root / file).unlink()
    for file in journal.files:
        _draft_of(tree.root / file).unlink(missing_ok=True)
    for folder in journal.new_folders[::-1]:
        with contextlib.suppress(OSError):
            (tree.root / folder).rmdir()
    (backups / _JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(backups, ignore_errors=True)


def _draft_of(path: Path) -> Path:
    return path.with_name(path.name + _DRAFT)


def _copy(source: Path, target: Path) -> None:
    """With its times, so that cached bytecode is judged rightly; a link stays a link."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    shutil.copy2(source, target, follow_symlinks=False)
    if not target.is_symlink():
        _flush(target)


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    _flush(path)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _hash_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
