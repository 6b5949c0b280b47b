"""A worker's log of its collectives: for each group, two counts and a ring of the last ones.

It reads a tensor's size and type, never its content, and waits for no device. So it knows what the
host has launched, and nothing of what the device has finished.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from sys import _getframe
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, TypedDict

from rankstep.patching.fix import Method
from rankstep.recorder.activity import Frame, is_plumbing
from rankstep.recorder.recorder import Recorder

RING = 128
# While all goes well, only enough for a process that is about to be aborted.
_SHORT_RING = 8
_MOST_OUTSIDE_GROUPS = 8
# Its number, and then the op, the size, the dtype, and the caller's code and place in that.
_Entry = tuple[int, str, int, object, CodeType, int]
# Given a collective's arguments: its group, and its size and dtype where all members must agree.
Describe = Callable[[tuple[Any, ...], dict[str, Any]], tuple["GroupLog", int, object]]


class StoredGroup(TypedDict):
    """A group in a worker's record."""

    name: str
    # The workers' numbers across all ranks, as in `0-3,8`. Empty if there may be others.
    members: str
    size: int
    own: int
    entered: int
    left: int
    # Each `OP|DTYPE|SITE` once, and for each of the last collectives `KIND:SIZE`.
    kinds: list[str]
    ring: str


class GroupLog:
    """One group's collectives on this worker."""

    __slots__ = ("_fixed", "_stored", "entered", "is_outside", "left", "ring")

    def __init__(self, name: str, members: str, size: int, own: int) -> None:
        self._fixed, self.is_outside = (name, members, size, own), not members
        self.entered = self.left = 0
        # The replay of a graph is one item: its last number, and what was captured.
        self.ring: deque[_Entry | tuple[int, list[_Entry]]] = deque(maxlen=RING)
        self._stored: tuple[int, int, list[str], str] = (0, 0, [], "")

    def as_data(self, length: int) -> StoredGroup:
        left, items = self.left, self.ring.copy()
        entered = items[-1][0] if items else 0
        if self._stored[:2] != (entered, length):
            kinds: dict[str, int] = {}
            ring = [
                f"{kinds.setdefault(_kind(op, dtype, code, place), len(kinds))}:{size}"
                for _, (_, op, size, dtype, code, place) in zip(
                    range(length), _backwards(items), strict=False
                )
            ]
            self._stored = entered, length, list(kinds), " ".join(reversed(ring))
        name, members, size, own = self._fixed
        return StoredGroup(
            name=name,
            members=members,
            size=size,
            own=own,
            entered=entered,
            left=left,
            kinds=self._stored[2],
            ring=self._stored[3],
        )


def _backwards(items: deque[Any]) -> Iterator[_Entry]:
    for item in reversed(items):
        yield from reversed(item[1]) if len(item) == 2 else (item,)


@functools.lru_cache(maxsize=1024)
def _kind(op: str, dtype: object, code: CodeType, place: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= place < end), 0)
    site = Frame(code.co_filename, line or 0, code.co_name)
    return f"{op}|{str(dtype or '').removeprefix('torch.')}|{site}"


def _find_site(frame: FrameType) -> tuple[CodeType, int, int]:
    depth = 1
    while is_plumbing(frame.f_code.co_filename, frame.f_code.co_name) and frame.f_back:
        frame, depth = frame.f_back, depth + 1
    return frame.f_code, frame.f_lasti, depth


class CollectiveLog:
    """The groups of one worker, and the wrappers that fill their logs."""

    def __init__(self, recorder: Recorder, is_tracing: Callable[[], bool]) -> None:
        self._recorder, self._is_tracing = recorder, is_tracing
        self.groups: dict[object, GroupLog] = {}
        # By thread. A collective that is made of others counts once.
        self._inside: dict[int, GroupLog] = {}
        self._spans: dict[int, GroupLog] = {}
        # Holds what is being captured into a graph, which launches nothing.
        self._captures: list[dict[GroupLog, list[_Entry]]] = []

    def logged(self, method: Method, op: str, describe: Describe, *, span: bool = False) -> Method:
        """A `span` may hold collectives of other groups, which then count as well."""
        inside = self._spans if span else self._inside
        recorder, is_tracing, captures = self._recorder, self._is_tracing, self._captures
        # How far up the stack each known call site has been, and the last one was.
        depths: dict[int, int] = {}
        depth = 1

        @functools.wraps(method)
        def collective(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if is_tracing() or (thread := get_ident()) in inside:
                return method(*args, **kwargs)
            try:
                group, size, dtype = describe(args, kwargs)
                try:
                    frame = _getframe(depth)
                except ValueError:
                    frame = _getframe()
                # Walking up the stack would be half of the cost. Hashing code is slow too.
                if depths.get(id(code := frame.f_code) + (place := frame.f_lasti)) != depth:
                    code, place, depth = _find_site(_getframe(1))
                    depths[id(code) + place] = depth
                entry = group.entered + 1, op, size, dtype, code, place
                # Or this frame would keep itself alive.
                del frame
            except Exception:
                # Bad arguments are for the method itself to refuse.
                entry = None
            if entry is None:
                return method(*args, **kwargs)
            if launches := not captures:
                group.entered += 1
                group.ring.append(entry)
            else:
                captures[-1].setdefault(group, []).append(entry)
            inside[thread] = group
            recorder.moves += 1
            try:
                return method(*args, **kwargs)
            finally:
                del inside[thread]
                group.left += launches

        return collective

    def begin_capture(self) -> None:
        self._captures[:] = [{}]

    def end_capture(self) -> dict[GroupLog, list[_Entry]]:
        return self._captures.pop() if self._captures else {}

    def replay(self, captured: dict[GroupLog, list[_Entry]]) -> None:
        self._recorder.moves += 1
        for group, entries in captured.items():
            group.entered += len(entries)
            group.left += len(entries)
            group.ring.append((group.entered, entries))

    def as_facts(self, thread: int, stalled: bool) -> dict[str, object]:
        """`inside` is the index of the group whose collective that thread is in."""
        current = self._inside.get(thread) or self._spans.get(thread)
        used = [
            group for group in list(self.groups.values()) if group.ring and group is not current
        ]
        outside = [group for group in used if group.is_outside][-_MOST_OUTSIDE_GROUPS:]
        shown = [*(g for g in used if not g.is_outside), *outside, *filter(None, [current])]
        return {
            "groups": [group.as_data(RING if stalled else _SHORT_RING) for group in shown],
            "inside": len(shown) - 1 if current else None,
        }
