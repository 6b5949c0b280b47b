"""One call of `choose_one` in tuning mode, and its part of the profiling cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

from rankstep.engines.trtllm.upstream import Entries, Entry, Key, OpConfig, OpRunner, Shapes, Tuner

_K = TypeVar("_K")
# A profile is known by its key for each runner.
Profile = tuple[Key, ...]


def best_of(tables: Iterable[dict[_K, Entry]], *, first_decides: bool = False) -> dict[_K, Entry]:
    """As upstream merges: the fastest, and of equals the lowest rank's."""
    best: dict[_K, Entry] = {}
    for table in tables:
        for key, entry in table.items():
            if key not in best or (not first_decides and entry[-1] < best[key][-1]):
                best[key] = entry
    return best


class _OpenCalls(threading.local):
    """The calls of `choose_one` that a thread is in, the outermost first."""

    def __init__(self) -> None:
        # None stands for a call that is left to upstream.
        self.stack: list[Call | None] = []


OPEN_CALLS = _OpenCalls()


def current_call() -> Call | None:
    return OPEN_CALLS.stack[-1] if OPEN_CALLS.stack else None


@contextmanager
def opened(call: Call | None) -> Iterator[None]:
    OPEN_CALLS.stack.append(call)
    try:
        yield
    finally:
        OPEN_CALLS.stack.pop()


@contextmanager
def first_lookup_missing(tuner: Tuner) -> Iterator[None]:
    """Send `choose_one` past its early return, up to `cache_pp_recv`, with which tuning begins."""
    cache = tuner.profiling_cache

    def restore() -> None:
        vars(cache).pop("search_cache", None)
        vars(tuner).pop("cache_pp_recv", None)

    def begin_tuning() -> None:
        restore()
        tuner.cache_pp_recv()

    # On the instances, so that a look-up during inference meets no wrapper.
    cache.search_cache = lambda *args, **kwargs: (False, *cache.fallback_entry())
    tuner.cache_pp_recv = begin_tuning
    try:
        yield
    finally:
        restore()


class Call:
    """One call of `choose_one` that the ranks tune together."""

    def __init__(
        self,
        tuner: Tuner,
        op: str,
        runners: list[OpRunner],
        config: OpConfig,
        inputs: object,
        upstream: Callable[[], object],
    ) -> None:
        self.tuner, self.op, self.runners, self.config = tuner, op, runners, config
        self.strategy = config.distributed_tuning_strategy.name
        self.nested = bool(OPEN_CALLS.stack)
        self._inputs, self._upstream = inputs, upstream
        self._shapes = tuple(tuner._get_input_sizes(inputs))
        # What the wrappers of upstream's steps do in this call. None leaves a step to upstream.
        self.tunes_here: bool | None = None
        self.shares: dict[Profile, tuple[int, int]] = {}
        self.in_place_of_sync: Callable[[], None] = lambda: None
        self.profile_in_hand: Profile | None = None

    @property
    def cache(self) -> Entries:
        return self.tuner.profiling_cache.cache

    @property
    def root_decides(self) -> bool:
        return self.strategy == "BROADCAST"

    @cached_property
    def looked_up(self) -> Profile:
        return self.keys_for(self._shapes, mapped=True)

    @property
    def afresh(self) -> bool:
        """Upstream tunes such an op at each call, for the kernels that this compiles."""
        return getattr(self.config, "exclude_from_cache", False)

    @property
    def hit(self) -> bool:
        return not self.afresh and self.has(self.looked_up)

    @cached_property
    def profiles(self) -> list[Profile]:
        profiles = self.tuner._optimization_profiles(self.config, self._inputs)
        return [self.keys_for(profile.get_opt_shapes()) for profile in profiles]

    @cached_property
    def family(self) -> Profile:
        """Equal for calls that differ only in their number of tokens."""
        return tuple(map(self._without_sizes, self.looked_up))

    def keys_for(self, shapes: Shapes, *, mapped: bool = False) -> Profile:
        key_of = self.tuner.profiling_cache.get_cache_key
        return tuple(
            key_of(self.op, runner, shapes, self.config, apply_map_to_tuning_buckets=mapped)
            for runner in self.runners
        )

    def has(self, profile: Profile) -> bool:
        return any(key in self.cache for key in profile)

    def lacking(self) -> list[Profile]:
        return [profile for profile in self.profiles if not self.has(profile)]

    def is_bucket(self, profile: Profile) -> bool:
        """False for the profile of the exact size, which upstream tunes and never looks up."""
        return profile == self.looked_up or profile != self.keys_for(self._shapes)

    def entries(self) -> Entries:
        of_op = self.tuner.profiling_cache.get_specific_custom_op(self.op)
        return {
            key: entry
            for key, entry in of_op.items()
            if len(key[3]) == len(self._shapes) and self._without_sizes(key) in self.family
        }

    def evict(self, profile: Profile) -> None:
        for key in profile:
            self.cache.pop(key, None)

    def take_all_tactics(self) -> None:
        self.tunes_here = True
        self.shares = {profile: (0, 1) for profile in self.profiles if self.is_bucket(profile)}

    def answer(self) -> object:
        # Not `opened`, which costs too much for a nested op's repeats.
        OPEN_CALLS.stack.append(self)
        try:
            return self._upstream()
        finally:
            OPEN_CALLS.stack.pop()

    def tune(self) -> object:
        with opened(self), first_lookup_missing(self.tuner):
            return self._upstream()

    def _without_sizes(self, key: Key) -> Key:
        dynamic = {(spec.input_idx, spec.dim_idx) for spec in self.config.dynamic_tensor_specs}
        shapes = tuple(
            tuple(None if (tensor, axis) in dynamic else size for axis, size in enumerate(shape))
            for tensor, shape in enumerate(key[3])
        )
        return (*key[:3], shapes)
