"""What recording costs this worker, for `rankstep bench`."""

from __future__ import annotations

import time
import timeit
from types import SimpleNamespace
from typing import Any, cast

from rankstep.recorder.collectives import CollectiveLog
from rankstep.recorder.recorder import Recorder
from rankstep.recorder.torch_hooks import ProcessGroups, describer
from rankstep.recorder.worker import WorkerRecorder

_CALLS, _REPEATS = 200, 50
# As many as lie between a layer and its all-reduce on a GPU.
_FRAMES_BETWEEN = 4


def measure_cost(worker: WorkerRecorder, torch: Any) -> dict[str, float]:
    """The time of one collective's logging, and two totals since the worker started."""
    return {
        "microseconds": _time_logging(torch),
        "collectives": sum(group.entered for group in worker.log.groups.values()),
        "writer_seconds": worker.recorder.cpu_seconds(),
    }


def _time_logging(torch: Any) -> float:
    """The real wrapper, on a log of its own, around a collective that does nothing."""
    log = CollectiveLog(
        cast(Recorder, SimpleNamespace(moves=0)), torch.compiler.is_dynamo_compiling
    )
    describe = describer(ProcessGroups(log, torch, lambda _: "").log_of, 2, 0)
    tensor, group = torch.zeros(8, device="cpu"), torch.distributed.group.WORLD

    def nothing(tensor: object, op: object, group: object) -> None:
        pass

    def seconds(collective: Any) -> float:
        # Its name makes it plumbing, so that the search for the caller passes each of its frames.
        def all_reduce(depth: int) -> object:
            return all_reduce(depth - 1) if depth > 1 else collective(tensor, None, group)

        timer = timeit.Timer(lambda: all_reduce(_FRAMES_BETWEEN), timer=time.thread_time)
        return min(timer.repeat(_REPEATS, _CALLS)) / _CALLS

    return 1e6 * (seconds(log.logged(nothing, "all_reduce", describe)) - seconds(nothing))
