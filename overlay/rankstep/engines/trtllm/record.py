"""Records the tuning of a TensorRT-LLM rank: its place, and what it has done with each op."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import re
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from rankstep.engines.trtllm.contract import TUNER_MODULE, WARM_UP_HOMES, dependencies_of
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.engines.trtllm.upstream import ModelEngine, OpConfig, OpRunner, RankMapping, Tuner
from rankstep.recorder.recorder import Recorder

MODULES = (TUNER_MODULE, *WARM_UP_HOMES.values())
_OPS_KEPT = 24
_COLLECTIVE = re.compile(
    r"all_?reduce|all_?gather|all_?to_?all|barrier|b(road)?cast|synchronize", re.I
)
# What a launcher gives to all ranks of one start.
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "MASTER_ADDR", "MASTER_PORT")
_Context = Callable[..., contextlib.AbstractContextManager[None]]


class _Watcher:
    """The recorder of this process's tuning, with a tally for each recent op."""

    def __init__(self, folder: Path, mapping: RankMapping) -> None:
        self.ops: dict[str, dict[str, Any]] = {}
        self.open_ops: list[str] = []
        self.facts: dict[str, object] = {
            "stage": mapping.pp_rank,
            "batch": None,
            "from_file": False,
            "out_of_memory": False,
        }
        self.thread = threading.get_ident()
        job = [os.environ.get(name, "") for name in _JOB_VARIABLES]
        origin = job if any(job[2:]) or all(job[:2]) else [socket.gethostname(), os.getppid()]
        identity = {
            "engine": "trtllm",
            "version": getattr(sys.modules["tensorrt_llm"], "__version__", ""),
            "group": hashlib.sha256(repr(origin).encode()).hexdigest()[:12],
            "rank": mapping.rank,
            "size": mapping.tp_size * mapping.cp_size * mapping.pp_size,
        }
        self.recorder = Recorder(folder, identity, LEDGER, self._read_facts)
        atexit.register(self.recorder.end, "shut down")

    @contextlib.contextmanager
    def at(self, place: str, detail: str = "") -> Iterator[None]:
        recorder = self.recorder
        before = recorder.place, recorder.detail
        recorder.place, recorder.detail = place, ", ".join(filter(None, (before[1], detail)))[:300]
        recorder.moves += 1
        try:
            yield
        finally:
            recorder.place, recorder.detail = before
            recorder.moves += 1

    @contextlib.contextmanager
    def warm_up(self, engine: ModelEngine, *_: object, **__: object) -> Iterator[None]:
        self.ops.clear()
        self.facts["batch"] = None
        self.facts["from_file"] = os.path.exists(os.environ.get("TLLM_AUTOTUNER_CACHE_PATH", ""))
        self.recorder.note("warm-up begins")
        with self.at("warm-up"):
            yield
        self.recorder.note("warm-up ends")

    @contextlib.contextmanager
    def general_warm_up(self, *_: object, **__: object) -> Iterator[None]:
        self.facts |= {"batch": None, "out_of_memory": False}
        with self.at("warm-up"):
            yield

    @contextlib.contextmanager
    def op(
        self,
        tuner: Tuner,
        custom_op: str,
        runners: list[OpRunner],
        tuning_config: OpConfig,
        inputs: object,
        **_: object,
    ) -> Iterator[None]:
        tally = self.ops.pop(custom_op, None) or {"calls": 0, "misses": 0, "failures": 0}
        self.ops = dict([*self.ops.items(), (custom_op, tally)][-_OPS_KEPT:])
        with contextlib.suppress(Exception):
            tally |= _look_up(tuner, custom_op, runners, tuning_config, inputs)
            tally["calls"] += 1
            tally["misses"] += not tally["hit"]
            if not tally["hit"] or tally["calls"] == 1:
                self.recorder.note(f"{'hit' if tally['hit'] else 'miss'} in {custom_op}")
        self.recorder.steps += 1
        self.open_ops.append(custom_op)
        try:
            with self.at("op", f"op {custom_op}"):
                yield
        finally:
            self.open_ops.pop()

    @contextlib.contextmanager
    def tactic(
        self,
        tuner: Tuner,
        runner: OpRunner,
        inputs: object,
        tactic: object,
        *_: object,
        **__: object,
    ) -> Iterator[None]:
        try:
            with self.at("tactic", f"tactic {tactic}"):
                yield
        except Exception:
            for op in self.open_ops[-1:]:
                self.ops.get(op, {"failures": 0})["failures"] += 1
            raise

    def _read_facts(self, stalled: bool) -> dict[str, object]:
        tuner = sys.modules[TUNER_MODULE].AutoTuner._instance
        return self.facts | {
            "tuning": bool(tuner and tuner.is_tuning_mode),
            "open_ops": list(self.open_ops),
            "ops": {op: tally.copy() for op, tally in self.ops.copy().items()},
            "blocked_in": self._collective_in_hand() if stalled else "",
        }

    def _collective_in_hand(self) -> str:
        """Compiling and waiting look alike from outside, so ask what the innermost lines call."""
        frames = traceback.extract_stack(sys._current_frames().get(self.thread), limit=4)
        if any(frame.name == "meet" for frame in frames):
            return "meeting"
        calls = (_COLLECTIVE.search(f"{frame.name} {frame.line}") for frame in frames[::-1])
        return next((call[0].lower() for call in calls if call), "")


def _look_up(
    tuner: Tuner, op: str, runners: list[OpRunner], config: OpConfig, inputs: object
) -> dict[str, object]:
    search, shapes = tuner.profiling_cache.search_cache, tuple(tuner._get_input_sizes(inputs))
    hit, _, tactic, _ = search(op, runners, shapes, config)
    seen: dict[str, object] = {
        "strategy": config.distributed_tuning_strategy.name,
        "runner": str(runners[0].unique_id())[:200],
        "hit": hit,
        "tactic": str(tactic)[:100],
    }
    if not hit:
        profiles = [p.get_opt_shapes() for p in tuner._optimization_profiles(config, inputs)]
        found = [
            search(op, runners, p, config, apply_map_to_tuning_buckets=False) for p in profiles
        ]
        seen |= {"profiles": len(profiles), "lacking": sum(not entry[0] for entry in found)}
    return seen


_watchers: list[_Watcher] = []


def _noting_lack_of_memory(release_batch_context: _Context) -> _Context:
    @functools.wraps(release_batch_context)
    @contextlib.contextmanager
    def wrapper(*args: object, **kwargs: object) -> Iterator[None]:
        try:
            with release_batch_context(*args, **kwargs) as batch:
                yield batch
        except sys.modules["torch"].OutOfMemoryError:
            for watcher in _watchers:
                watcher.facts["out_of_memory"] = True
            raise

    return wrapper


def install(module: ModuleType, folder: Path) -> None:
    def watcher_of(owner: Tuner) -> _Watcher | None:
        with contextlib.suppress(Exception):
            if not _watchers:
                _watchers.append(_Watcher(folder, dependencies_of(owner).mapping))
        return _watchers[0] if _watchers else None

    def wrap(owner: object, name: str, context: _Context, *, only_tuning: bool = False) -> None:
        method = getattr(owner, name, None)
        if method is None or hasattr(method, "rankstep_records"):
            return

        @functools.wraps(method)
        def wrapper(self: Tuner, /, *args: object, **kwargs: object) -> object:
            if (only_tuning and not self.is_tuning_mode) or not (watcher := watcher_of(self)):
                return method(self, *args, **kwargs)
            if name.endswith("_warmup") or not watcher.open_ops:
                watcher.thread = threading.get_ident()
            elif watcher.thread != threading.get_ident():
                return method(self, *args, **kwargs)
            with context(watcher, self, *args, **kwargs):
                result = method(self, *args, **kwargs)
            if name == "_create_warmup_request" and watcher.recorder.place == "warm-up":
                watcher.facts["batch"] = result is not None
            return result

        vars(wrapper)["rankstep_records"] = True
        setattr(owner, name, wrapper)

    def place(name: str) -> _Context:
        return lambda watcher, *_, **__: watcher.at(name)

    if tuner := getattr(module, "AutoTuner", None) if module.__name__ == TUNER_MODULE else None:
        wrap(tuner, "choose_one", _Watcher.op, only_tuning=True)
        wrap(tuner, "_profile_single_kernel", _Watcher.tactic)
        wrap(tuner, "_maybe_sync_cache_data", place("exchange"))
        wrap(tuner, "_hit_on_all_ranks", place("hit vote"))
    for home in (getattr(module, name, None) for name in WARM_UP_HOMES):
        wrap(home, "_run_autotuner_warmup", _Watcher.warm_up)
        wrap(home, "_general_warmup", _Watcher.general_warm_up)
        if release := getattr(home, "_release_batch_context", None):
            home._release_batch_context = _noting_lack_of_memory(release)  # type: ignore[union-attr]
        wrap(home, "_create_warmup_request", lambda *_, **__: contextlib.nullcontext())
