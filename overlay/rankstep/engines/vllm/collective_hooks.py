"""Logs the collectives that a vLLM worker makes without going through torch."""

from __future__ import annotations

import importlib
import inspect
import weakref
from collections.abc import Mapping
from typing import Any

from rankstep.recorder.collectives import CollectiveLog, Describe, GroupLog
from rankstep.recorder.numbers import write_numbers
from rankstep.recorder.torch_hooks import ProcessGroups, hook_torch

_STATE = "vllm.distributed.parallel_state"
_MOE = "vllm.model_executor.layers.fused_moe.modular_kernel"
_Described = tuple[GroupLog, int, object]
# By method of `GroupCoordinator`. The first three run inside custom ops, which are not traced.
_EVEN = {
    "_all_reduce_out_place": "all_reduce",
    "_all_gather_out_place": "all_gather",
    "_reduce_scatter_out_place": "reduce_scatter",
    "gather": "gather",
}
# With the place of the parts' sizes among the arguments.
_UNEVEN = {
    "all_gatherv": ("all_gatherv", 3),
    "reduce_scatterv": ("reduce_scatterv", 3),
    "reduce_scatterv_into_output": ("reduce_scatterv", 4),
}
_OF_PYNCCL = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "send", "recv")


def hook_vllm(log: CollectiveLog, torch: Any) -> None:
    state = importlib.import_module(_STATE)

    def name_of(group: Any) -> str:
        for name, reference in list(state._groups.items()):
            for kind, suffix in (("device_group", ""), ("cpu_group", " (cpu)")):
                if getattr(reference(), kind, None) is group:
                    return f"{name}{suffix}" if type(reference()) is state.GroupCoordinator else ""
        return ""

    groups = ProcessGroups(log, torch, name_of)
    hook_torch(log, torch, groups)
    _hook_coordinator(log, state.GroupCoordinator, groups)
    _hook_outside_groups(log)


def _hook(
    log: CollectiveLog, owner: type, name: str, op: str, describe: Describe, *, span: bool = False
) -> None:
    if inspect.isfunction(method := vars(owner).get(name)):
        setattr(owner, name, log.logged(method, op, describe, span=span))


def _hook_coordinator(log: CollectiveLog, coordinator: type, groups: ProcessGroups) -> None:
    log_of = groups.log_of

    def even(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Described:
        tensor = args[1] if len(args) > 1 else kwargs["input_"]
        return log_of(args[0].device_group), tensor.numel(), tensor.dtype

    def uneven(sizes_at: int) -> Describe:
        def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Described:
            sizes = args[sizes_at] if len(args) > sizes_at else kwargs.get("sizes")
            return log_of(args[0].device_group), sum(sizes or ()), None

        return describe

    def on_host(args: tuple[Any, ...], _: dict[str, Any]) -> _Described:
        return log_of(args[0].cpu_group), args[1].numel(), args[1].dtype

    for name, op in _EVEN.items():
        _hook(log, coordinator, name, op, even)
    for name, (op, sizes_at) in _UNEVEN.items():
        _hook(log, coordinator, name, op, uneven(sizes_at))
    _hook(log, coordinator, "cpu_all_reduce_", "all_reduce", on_host)


def _hook_outside_groups(log: CollectiveLog) -> None:
    """Weight transfers use these. Who else is in such a group cannot be seen from here."""

    def of_communicator(args: tuple[Any, ...], _: dict[str, Any]) -> _Described:
        communicator, key = args[0], id(args[0])
        if key not in log.groups:
            log.groups[key] = GroupLog("outside", "", communicator.world_size, communicator.rank)
            weakref.finalize(communicator, log.groups.pop, key, None)
        return log.groups[key], args[1].numel(), args[1].dtype

    def of_rendezvous(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Described:
        given = dict(zip(("host", "port", "rank", "world_size"), args, strict=False)) | kwargs
        name = f"outside, at port {int(given['port'])}"
        log.groups["rendezvous"] = GroupLog(name, "", int(given["world_size"]), int(given["rank"]))
        return log.groups["rendezvous"], 0, None

    pynccl = importlib.import_module("vllm.distributed.device_communicators.pynccl")
    for name in _OF_PYNCCL:
        _hook(log, pynccl.PyNcclCommunicator, name, name, of_communicator)
    stateless = importlib.import_module("vllm.distributed.utils").StatelessProcessGroup
    stateless.create = staticmethod(log.logged(stateless.create, "rendezvous", of_rendezvous))


def hook_moe(log: CollectiveLog, modules: Mapping[str, Any]) -> None:
    """An all-to-all kernel such as DeepEP's is called from these two methods, and nowhere else."""
    experts = modules[_STATE].get_ep_group()
    if "moe" in log.groups or experts.world_size == 1:
        return
    members = write_numbers(experts.ranks)
    group = log.groups["moe"] = GroupLog("moe", members, experts.world_size, experts.rank_in_group)
    for name in ("FusedMoEKernelModularImpl", "FusedMoEModularKernel"):
        for method in ("_prepare", "_finalize") if hasattr(modules[_MOE], name) else ():
            owner = getattr(modules[_MOE], name)
            _hook(log, owner, method, method[1:], lambda *_: (group, 0, None), span=True)
