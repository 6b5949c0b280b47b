"""Tells a hang from slowness, and says who waits where."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rankstep.stress.history import Event
from rankstep.stress.target import Silence
from rankstep.stress.vllm.checker import Checker

QUIET_SECONDS = 5.0
# Any call is over within two waves' worth of dummy batches, and a wave votes every 32 steps.
MAX_IDLE_DUMMY_BATCHES = 256

_PLACES = {
    "forward": "waits in a forward pass",
    "dummy": "waits in a dummy batch",
    "update": "waits in the weight update (collective_rpc)",
    "gate": "is held at the scenario's gate",
}
_ENGINE_FRAMES = {
    "resume_scheduler": "waits in the resume barrier",
    "_has_global_unfinished_reqs": "waits in the all-reduce that ends a wave",
    "collective_rpc": "waits for its worker",
    "_process_input_queue": "is idle, waiting for a message",
}


class HangWatch(Silence):
    """A silence that also knows a group which makes no progress, but only spins."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds_since_progress = 0.0
        self._dummy_batches = 0

    def feed(self, event: Event) -> None:
        super().feed(event)
        if event.get("place") == "dummy" or event["kind"] == "launch":
            self._dummy_batches += event["rank"] == 0
        elif event["kind"] not in ("leave", "retire"):
            self.seconds_since_progress = 0.0
            self._dummy_batches = 0

    def tick(self, seconds: float) -> None:
        self.seconds_since_progress += seconds
        super().tick(seconds)

    @property
    def spinning(self) -> bool:
        return self._dummy_batches > MAX_IDLE_DUMMY_BATCHES

    @property
    def stalled_seconds(self) -> float:
        return self.seconds_since_progress if self.spinning else self.seconds

    @property
    def hung(self) -> bool:
        return self.stalled_seconds >= QUIET_SECONDS


def describe_places(checker: Checker) -> list[str]:
    """Of the ranks whose workers are busy."""
    return [f"rank {rank} {_PLACES[place]}" for rank, place in sorted(checker.places.items())]


def describe_waits(checker: Checker, engine_stacks: Mapping[int, str], spinning: bool) -> list[str]:
    lines = []
    for rank in range(checker.begin["dp"]):
        if spinning:
            where = "runs dummy batches without end"
        elif rank in checker.places:
            where = _PLACES[checker.places[rank]]
        elif checker.on_device[rank]:
            where = _PLACES["dummy"]
        else:
            where = _engine_place(engine_stacks.get(rank, ""))
        lines.append(f"rank {rank} {where}")
    awaited = list(dict.fromkeys(call["name"] for call in checker.calls.values()))
    if not awaited and checker.requests:
        awaited = [f"request {request_id}" for request_id in list(checker.requests)[:3]]
    return [*lines, f"the front end waits for {', '.join(awaited)}"] if awaited else lines


def _engine_place(stacks: str) -> str:
    loops = [thread for thread in stacks.split("\n\n") if " in run_busy_loop" in thread]
    functions = re.findall(r", line \d+ in (\S+)", loops[0]) if loops else []
    for function, place in _ENGINE_FRAMES.items():
        if function in functions:
            return place
    return f"is in {functions[0]}()" if functions else "does not answer: stopped or dead"
