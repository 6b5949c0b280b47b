"""Before a vote, a barrier or a forward, a rank makes sure that its peers are bound for it too.

A meeting is a log in the store. It takes place at the first record after which all ranks are
present, so each rank comes to the same answer, and one can leave until then.
"""

import time
from collections.abc import Generator
from typing import Any

from rankstep.engines.vllm.store import BRIEF_SECONDS, Row, Store, wait_until
from rankstep.engines.vllm.weight_guard import WeightGuard, fatal_error_of

# How soon ranks that hold back a forward meet again, if nothing has changed on their own side.
_HOLD_SECONDS = 0.1
# In the place of whether it has requests: a rank has stopped waiting, and is in the forward.
_GONE_ON = "gone on"


class PeersMissing(Exception):
    """Some ranks have not been sent the call, or have failed it."""


class Meetings:
    """One rank's meetings. Every rank attends each of them once, in the same order."""

    def __init__(self, store: Store, name: str, rank: int, size: int) -> None:
        self._store, self._row, self._rank, self._size = store, Row(store, name, size), rank, size
        self._purpose = self._ticket = ""
        self._absent: list[int] = []
        # What each rank has brought, once all are present.
        self.details: list[Any] = []
        # For the recorder: whom this rank waits for, while it does.
        self.awaited = ""

    def join(self, purpose: str, ticket: str = "", detail: object = None) -> None:
        self._purpose, self._ticket, self.details = purpose, ticket, []
        self._store.post(self._row.key, self._rank, "here", purpose, ticket, detail)

    def leave(self) -> bool:
        """Return False if it is too late, because all were present."""
        self._store.post(self._row.key, self._rank, "left", "", "", None)
        return not self.is_full()

    def move_on(self) -> None:
        self._row.advance()

    def refuse(self, ticket: str, reason: str) -> None:
        """This rank will not come for that call, so all who do come fail it."""
        if ticket:
            self._store.post(self._row.key, self._rank, "refuses", reason, ticket, None)

    def attend(
        self, purpose: str, ticket: str, seconds: float, detail: object = None
    ) -> Generator[None, None, list[Any]]:
        """Yield to the engine's loop until the peers have come, and return their details."""
        deadline = time.monotonic() + seconds
        self.join(purpose, ticket, detail)
        wait_until(self.is_full, BRIEF_SECONDS)
        while not (self.details or self.is_full()):
            if time.monotonic() > deadline:
                # With a ticket the peers are sure to come. The collective waits for a slow one,
                # and fails on a dead one, as on stock.
                if ticket or not self.leave():
                    break
                raise PeersMissing(
                    f"rankstep: rank {', '.join(map(str, self._absent))} did not take up this "
                    f"call within {seconds:g} s (RANKSTEP_PEER_TIMEOUT), so no rank has paused or "
                    "resumed for it. Send it to all servers at once, not in turn"
                )
            self.awaited = f"rank {', '.join(map(str, self._absent[:8]))} to {purpose}"
            yield
            self.awaited = ""
        self.move_on()
        return self.details

    def is_full(self) -> bool:
        present: dict[int, tuple[str, object]] = {}
        refusals: dict[str, str] = {}
        # Since this rank came, so that a peer that gave up a moment before it is not blamed.
        seen: set[int] = set()
        for rank, action, text, ticket, detail in self._store.read(self._row.key):
            if action == "refuses":
                refusals.setdefault(ticket, text)
                present = {peer: its for peer, its in present.items() if its[0] != ticket}
            elif action == "left":
                present.pop(rank, None)
            elif text == self._purpose and ticket not in refusals:
                present[rank] = ticket, detail
                if len(present) == self._size:
                    self.details = [detail for _, detail in present.values()]
                    return True
                seen = set(present) if rank == self._rank else seen | {rank}
        if self._ticket in refusals:
            raise PeersMissing(refusals[self._ticket])
        peers = set(range(self._size)) - {self._rank}
        self._absent = sorted(peers - seen or peers - set(present))
        return False


class ForwardCheck:
    """After a call that may have touched the weights, the ranks meet before their next forward.

    If some rank's weights are not whole, they all hold the forward back. If none has a request to
    run, they all skip it instead, so that a pause can reach its vote.
    """

    def __init__(self, meetings: Meetings, weights: WeightGuard | None, timeout: float) -> None:
        self._meetings, self._weights, self._timeout = meetings, weights, timeout
        self.is_due = self.skips_forward = self.is_attending = self._has_requests = False
        self._since = 0.0
        # This rank's state when the ranks last held a forward back.
        self._held: object = None

    def make_due(self) -> None:
        """All ranks call it at the same place in their order."""
        self.is_due = self._weights is not None

    def is_holding(self, has_requests: bool) -> bool:
        if self._held is None or time.monotonic() - self._since > _HOLD_SECONDS:
            return False
        return self._held == self._describe(has_requests)

    def decide(self, has_requests: bool) -> bool | None:
        """Return whether all ranks step now, or None while some are missing."""
        meetings, seconds = self._meetings, 0.0
        assert self._weights
        if not self.is_attending:
            self.is_attending, self._has_requests, self._held = True, has_requests, None
            self._since, seconds = time.monotonic(), BRIEF_SECONDS
            meetings.join("step", detail=self._describe(has_requests))
        # In the end the forward waits for a slow peer, and fails on a dead one, as on stock.
        is_patient = self._weights.fault or time.monotonic() - self._since < self._timeout
        if not wait_until(meetings.is_full, seconds):
            if is_patient:
                return None
            meetings.join("step", detail=[_GONE_ON, self._weights.describe()])
            meetings.is_full()
        meetings.move_on()
        self.is_attending = False
        all_weights = [weights for _, weights in meetings.details]
        can_hold = bool(all_weights) and all(work != _GONE_ON for work, _ in meetings.details)
        is_uneven = can_hold and self._weights.awaits_other_servers(all_weights)
        faults = [] if is_uneven else self._weights.judge(all_weights)
        if faults and not can_hold:
            raise fatal_error_of(faults[0])
        self.is_due = is_uneven or bool(faults)
        self.skips_forward = self.is_due and not any(work for work, _ in meetings.details)
        if self.is_due and not self.skips_forward:
            self._held, self._since = self._describe(self._has_requests), time.monotonic()
        return self._held is None

    def lets_run(self, *, is_control_call: bool) -> bool:
        """Leave for a message that could change what this rank has told the others."""
        if self.is_attending and (is_control_call or not self._has_requests):
            self.is_attending = not self._meetings.leave()
            return not self.is_attending
        return True

    def _describe(self, has_requests: bool) -> list[object]:
        assert self._weights
        return [has_requests, self._weights.describe()]
