"""Logs the collectives that a worker makes through torch, also those within CUDA graphs."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from rankstep.patching.fix import Method
from rankstep.recorder.collectives import CollectiveLog, Describe, GroupLog
from rankstep.recorder.numbers import write_numbers

# For each function: where its group is, and a tensor whose size all members must share.
_FUNCTIONS: dict[str, tuple[int, int | None]] = {
    "all_reduce": (2, 0),
    "broadcast": (2, 0),
    "reduce": (3, 0),
    "all_gather_into_tensor": (2, 0),
    "reduce_scatter_tensor": (3, 0),
    "all_gather": (2, None),
    "reduce_scatter": (3, None),
    "gather": (3, None),
    "scatter": (3, None),
    "all_to_all": (2, None),
    "all_to_all_single": (4, None),
    "all_gather_object": (2, None),
    "broadcast_object_list": (2, None),
    "barrier": (0, None),
}


class ProcessGroups:
    """Gives each of torch's process groups its log."""

    def __init__(self, log: CollectiveLog, torch: Any, name_of: Callable[[Any], str]) -> None:
        """`name_of` knows the engine's own groups, which hold none but its workers."""
        self._groups, self._dist, self._name_of = log.groups, torch.distributed, name_of
        self._world = torch.distributed.distributed_c10d._world

    def log_of(self, group: Any) -> GroupLog:
        if group is None:
            group = self._world._default_pg
        return self._groups.get(id(group)) or self._add(group)

    def _add(self, group: Any) -> GroupLog:
        name = "default" if group is self._world._default_pg else self._name_of(group)
        members = write_numbers(self._dist.get_process_group_ranks(group)) if name else ""
        log = GroupLog(name or "outside", members, group.size(), group.rank())
        # The log must not keep a group alive, with its port and its device memory.
        weakref.finalize(group, self._groups.pop, id(group), None)
        return self._groups.setdefault(id(group), log)


def hook_torch(log: CollectiveLog, torch: Any, groups: ProcessGroups) -> None:
    # Not in `distributed_c10d`, whose functions torch recognises by identity.
    for name, (group_at, tensor_at) in _FUNCTIONS.items():
        if function := getattr(torch.distributed, name, None):
            describe = describer(groups.log_of, group_at, tensor_at)
            setattr(torch.distributed, name, log.logged(function, name, describe))
    graph = torch.cuda.CUDAGraph
    captured: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
    graph.capture_begin = _then(graph.capture_begin, lambda _: log.begin_capture())
    graph.capture_end = _first(graph.capture_end, lambda g: captured.update({g: log.end_capture()}))
    graph.replay = _first(graph.replay, lambda g: log.replay(captured.get(g, {})))


def describer(log_of: Callable[[Any], GroupLog], group_at: int, tensor_at: int | None) -> Describe:
    def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[GroupLog, int, object]:
        group = log_of(args[group_at] if len(args) > group_at else kwargs.get("group"))
        if tensor_at is None or not args:
            return group, 0, None
        return group, args[tensor_at].numel(), args[tensor_at].dtype

    return describe


def _first(method: Method, note: Callable[[Any], None]) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        with contextlib.suppress(TypeError):
            note(self)
        return method(self, *args, **kwargs)

    return wrapper


def _then(method: Method, note: Callable[[Any], None]) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, *args: object, **kwargs: object) -> object:
        result = method(self, *args, **kwargs)
        note(self)
        return result

    return wrapper
