"""What differs between two `observed` events of one plan."""

from __future__ import annotations

from collections.abc import Iterator

from rankstep.stress.history import Event

# Of one plan. Wide enough for a busy machine, and below the cluster's time limit for a peer.
ALLOWED_FACTOR, ALLOWED_SECONDS = 2, 2.0


def ended_cleanly(observed: Event) -> bool:
    return all(request["outcome"] != "failed" for request in observed["requests"].values())


def differences(stock: Event, overlay: Event | None) -> Iterator[str]:
    if overlay is None:
        yield "it does not end, and on stock it does"
        return
    for step, answer in stock["answers"].items():
        if (other := overlay["answers"].get(step)) != answer:
            yield f"step {step} answers {other}, and on stock {answer}"
    for rank, (due, seen) in enumerate(zip(stock["effects"], overlay["effects"], strict=True)):
        if seen != due:
            yield f"rank {rank} did {seen}, and on stock {due}"
    for step, request in stock["requests"].items():
        other = overlay["requests"][step]
        if other["outcome"] != request["outcome"]:
            yield f"step {step} ends {other['outcome']}, and on stock {request['outcome']}"
        # How far an aborted one got is a matter of timing, and so is where an update crossed it.
        elif request["tokens"] == request["due"] and other["due"] not in (None, other["tokens"]):
            yield f"step {step} gives {other['tokens']}, and on stock {request['tokens']}"
    if overlay["seconds"] > ALLOWED_FACTOR * stock["seconds"] + ALLOWED_SECONDS:
        yield f"it takes {overlay['seconds']:.1f} s, and on stock {stock['seconds']:.1f} s"
