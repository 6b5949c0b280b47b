"""Whether an engine may run a forward, given what its workers have reported of their weights."""

import time
from collections.abc import Sequence
from typing import Any

from rankstep.engines.vllm.executor import Call, WorkerCalls
from rankstep.engines.vllm.failure_log import LONGEST_TEXT
from rankstep.engines.vllm.weights import DECLARE, OPEN, TORN, Cause

DISCARDED = "discarded"
# For the other servers to be sent an update that one has taken. It may only have been a retry.
_OTHERS_SECONDS = 2.0
_REPAIRS = {
    OPEN: "Finish the update, or load all weights again",
    TORN: f"Load those tensors again, or call the RPC {DECLARE} if they are whole",
    DISCARDED: "Load the weights",
}


class WeightGuard:
    """Adds to the workers' reports what only the engine knows."""

    def __init__(self, calls: WorkerCalls, *, sleep_discards: bool) -> None:
        self._calls, self._sleep_discards = calls, sleep_discards
        # Only while it is certain that nothing has loaded the weights since a sleep of level 2.
        self.is_discarded = False
        # Since all were last whole: the calls without a ticket that have failed, and have loaded.
        self._failed: dict[str, Cause] = {}
        self._loaded: set[str] = set()
        self._attempts, self._awaits_others_until = 0, 0.0
        # Whether forwards have gone on without a load that a peer has had.
        self.lacks_a_load = False
        # A call that has loaded weights on a peer, and failed here.
        self._behind: Cause | None = None

    def after_call(self, call: Call) -> None:
        if call.has_loaded and not call.error:
            self.is_discarded, self._behind, self._failed = False, None, {}
            self._loaded.add(call.method)
        elif call.method == "sleep" and call.arguments and not call.error:
            self.is_discarded |= self._sleep_discards and call.arguments[1].get("level") == 2

    def after_unshared_call(self, call: Call, rank: int) -> None:
        """Each server is sent its own copy of this call, if any."""
        self._attempts += call.has_loaded or bool(call.error)
        if call.error:
            summary = f"{call.method} has raised on rank {rank}"
            self._failed[call.method] = summary, call.error[:LONGEST_TEXT]
        elif call.has_loaded:
            self._awaits_others_until, self.lacks_a_load = time.monotonic() + _OTHERS_SECONDS, False

    @property
    def fault(self) -> tuple[str, str, str] | None:
        """Return OPEN, TORN or DISCARDED, a summary, and the cause with its repair."""
        fault = self._calls.fault
        if not fault and self._behind:
            fault = TORN, f"the ranks' weights differ, because {self._behind[0]}", self._behind[1]
        elif not fault and self.is_discarded:
            fault = DISCARDED, "a sleep of level 2 has discarded the weights", ""
        return fault and (*fault[:2], ". ".join(filter(None, (fault[2], _REPAIRS[fault[0]]))))

    def describe(self) -> list[Any]:
        """What this rank tells its peers when they meet."""
        has_just_loaded = time.monotonic() < self._awaits_others_until
        return [self.fault, self._failed, sorted(self._loaded), self._attempts, has_just_loaded]

    def awaits_other_servers(self, descriptions: Sequence[Sequence[Any]]) -> bool:
        """Whether an update has reached only some servers so far."""
        *_, attempts, have_just_loaded = zip(*descriptions, strict=True)
        return len(set(attempts)) > 1 and any(have_just_loaded)

    def judge(self, descriptions: Sequence[Sequence[Any]]) -> list[Sequence[str]]:
        """Return the faults of all ranks. Each rank comes to the same answer."""
        faults = [fault for fault, *_ in descriptions if fault]
        loaded = {method for _, _, methods, *_ in descriptions for method in methods}
        for _, failed, *_ in descriptions:
            for method in loaded.intersection(failed):
                summary, cause = failed[method]
                faults.append((TORN, f"the ranks' weights differ, because {summary}", cause))
        for method in loaded.intersection(self._failed):
            self._behind = self._failed[method]
        if not faults:
            self.lacks_a_load |= bool(loaded) and any(d[3] > self._attempts for d in descriptions)
            self._failed, self._loaded, self._attempts = {}, set(), 0
        return faults


def refuse_resume(faults: Sequence[Sequence[str] | None]) -> None:
    """Discarded weights are often loaded after the resume, so their requests only wait."""
    for fault in faults:
        if fault and fault[0] != DISCARDED:
            raise error_of(fault)


def error_of(fault: Sequence[str]) -> RuntimeError:
    return RuntimeError(f"rankstep: {fault[1]}: {fault[2]}")


def fatal_error_of(fault: Sequence[str]) -> RuntimeError:
    """It names no repair, since none could reach a rank that is in the forward."""
    cause = f"{fault[1]}: {fault[2].removesuffix(_REPAIRS[fault[0]])}".rstrip(".: ")
    return RuntimeError(f"rankstep: {cause}. A peer has begun a forward, so start the job again")
