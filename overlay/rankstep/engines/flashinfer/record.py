"""Records the tuning of a FlashInfer rank: its place, and what it has found and timed."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rankstep.engines.flashinfer.contract import SET_GROUP
from rankstep.engines.flashinfer.ledger import LEDGER
from rankstep.engines.flashinfer.upstream import Found, ProcessGroup, Tuner
from rankstep.patching.fix import Method
from rankstep.recorder.recorder import IDLE, Recorder

# The place between the ops, while a group is set.
TUNING = "tuning"
_OPS_KEPT = 24
_PROFILES_KEPT = 100


class _Watcher:
    """The recorder of this process's part in one group, with a tally for each recent op."""

    def __init__(self, folder: Path, group: ProcessGroup) -> None:
        self.ops: dict[str, dict[str, Any]] = {}
        self.times_set = 0
        self._tally: dict[str, Any] = {}
        self._profile, self._lacks = "", False
        # The first rank to come names the group.
        name = group.get_group_store().compare_set("rankstep/group", "", uuid.uuid4().hex[:12])
        identity = {
            "engine": "flashinfer",
            "version": getattr(sys.modules["flashinfer"], "__version__", ""),
            "group": name.decode(),
            "rank": group.rank(),
            "size": group.size(),
        }
        self.recorder = Recorder(folder, identity, LEDGER, self._read_facts)
        atexit.register(self.recorder.end, "shut down")

    def move(self, place: str, detail: str = "") -> None:
        self.recorder.place, self.recorder.detail = place, detail[:300]
        self.recorder.moves += 1

    def begin(self) -> None:
        if self.recorder.place == IDLE:
            self.ops, self.times_set = {}, self.times_set + 1
            self.move(TUNING)

    @contextlib.contextmanager
    def op(self, custom_op: str, *_: object, **__: object) -> Iterator[None]:
        outer = self._tally, self.recorder.place, self.recorder.detail
        new = {"gave_up": 0, "found": [], "timed": {}}
        self._tally = tally = self.ops.pop(custom_op, new)
        self.ops = dict([*self.ops.items(), (custom_op, tally)][-_OPS_KEPT:])
        self.recorder.steps += 1
        self.move("op", f"op {custom_op}")
        try:
            yield
        finally:
            # A call that runs to its end looks up a profile which it has timed.
            tally["gave_up"] += self._lacks
            self._tally, self._lacks = outer[0], False
            self.move(*outer[1:])

    @contextlib.contextmanager
    def tactic(
        self, runner: object, inputs: object, tactic: object, *_: object, **__: object
    ) -> Iterator[None]:
        place, detail = self.recorder.place, self.recorder.detail
        timed = self._tally.get("timed", {})
        if self._profile in timed or len(timed) < _PROFILES_KEPT:
            timed[self._profile] = timed.get(self._profile, 0) + 1
        self.move("tactic", f"{detail}, tactic {tactic}")
        try:
            yield
        finally:
            self._lacks = False
            self.move(place, detail)

    def looked_up(self, tuner: Any, found: Found, shapes: object, config: object) -> None:
        self._profile = (
            f"{zlib.crc32(repr(tuner._find_nearest_profile(shapes, config)).encode()):x}"
        )
        self._lacks, tally = not found[0], self._tally
        if self._lacks and len(tally["timed"]) < _PROFILES_KEPT:
            tally["timed"].setdefault(self._profile, 0)
        elif self._profile not in (*tally["timed"], *tally["found"]):
            tally["found"] = [*tally["found"], self._profile][:_PROFILES_KEPT]

    def _read_facts(self, stalled: bool) -> dict[str, object]:
        ops = {op: t | {"timed": t["timed"].copy()} for op, t in self.ops.copy().items()}
        return {"times_set": self.times_set, "ops": ops}


def install(module: ModuleType, folder: Path) -> None:
    if not hasattr(module, SET_GROUP):
        return
    watchers: weakref.WeakKeyDictionary[ProcessGroup, _Watcher] = weakref.WeakKeyDictionary()
    current: list[_Watcher] = []

    def follow_group(set_group: Method, group: ProcessGroup | None) -> None:
        set_group(group)
        with contextlib.suppress(Exception):
            if group is None or group.size() == 1:
                while current:
                    current.pop().move(IDLE)
                return
            if group not in watchers:
                watchers[group] = _Watcher(folder, group)
            current[:] = [
                *(each for each in current if each is not watchers[group]),
                watchers[group],
            ]
            current[-1].begin()

    def inside(context: Callable[..., contextlib.AbstractContextManager[None]]) -> Method:
        def around(method: Method, tuner: Tuner, /, *args: object, **kwargs: object) -> object:
            if not (tuner.is_tuning_mode and current):
                return method(tuner, *args, **kwargs)
            with context(current[-1], *args, **kwargs):
                return method(tuner, *args, **kwargs)

        return around

    def look_up(search: Method, tuner: Tuner, /, *args: object, **kwargs: object) -> object:
        found = search(tuner, *args, **kwargs)
        if tuner.is_tuning_mode and current:
            with contextlib.suppress(Exception):
                current[-1].looked_up(tuner, found, *args[2:4])
        return found

    _wrap(module, SET_GROUP, follow_group)
    _wrap(module.AutoTuner, "search_cache", look_up)
    _wrap(module.AutoTuner, "choose_one", inside(_Watcher.op))
    _wrap(module.AutoTuner, "rank_tactics", inside(_Watcher.op))
    _wrap(module.AutoTuner, "_profile_single_kernel", inside(_Watcher.tactic))


def _wrap(owner: object, name: str, around: Method) -> None:
    if method := getattr(owner, name, None):
        wrapper = functools.wraps(method)(lambda *args, **kwargs: around(method, *args, **kwargs))
        setattr(owner, name, wrapper)
