"""Before a vote or a barrier, a rank makes sure that its peers are bound for it too.

A meeting is a log in the store. It takes place at the first record after which all ranks are
present, so each rank comes to the same answer, and one can leave until then.
"""

from __future__ import annotations

import time
from collections.abc import Generator
from typing import NamedTuple

from rankstep.engines.vllm.fixes.turns.brief_wait import BUSY_SECONDS, wait_briefly
from rankstep.engines.vllm.fixes.turns.store import Store

# A wait that yields to the engine's loop, which goes on serving and stepping.
Waiting = Generator[None, None, None]


class PeersMissing(Exception):
    """Some ranks have not been sent the call, or have failed it."""


class _Obstacle(NamedTuple):
    """Why a meeting has not taken place."""

    absent: list[int]
    refusal: str | None


class Meetings:
    """One rank's meetings. Every rank attends each of them once, in the same order."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._number = 0
        # For the recorder: whom this rank waits for, while it does.
        self.awaited = ""

    def attend(self, purpose: str, ticket: str, seconds: float) -> Waiting:
        """Wait for the peers. With a ticket they are sure to come, so a late one is no error."""
        deadline = time.monotonic() + seconds
        self._store.post(self._key, self._rank, "here", purpose, ticket)
        if not wait_briefly(lambda: not self._look(purpose, ticket), BUSY_SECONDS):
            while obstacle := self._look(purpose, ticket):
                if obstacle.refusal:
                    raise PeersMissing(obstacle.refusal)
                if time.monotonic() > deadline:
                    # A collective waits for a slow peer, and fails on a dead one, as on stock.
                    if not ticket:
                        self._leave(purpose, seconds)
                    break
                self.awaited = f"rank {', '.join(map(str, obstacle.absent[:8]))} to {purpose}"
                yield
                self.awaited = ""
        self._pass()

    def promise(self, purpose: str) -> None:
        """For a rank that is on its way to the collective already."""
        self._store.post(self._key, self._rank, "here", purpose, "")
        self._pass()

    def refuse(self, ticket: str, reason: str) -> None:
        """This rank will not come for that call, so all who do come fail it."""
        if ticket:
            self._store.post(self._key, self._rank, "refuses", reason, ticket)

    def _leave(self, purpose: str, seconds: float) -> None:
        self._store.post(self._key, self._rank, "left", purpose, "")
        if obstacle := self._look(purpose, ""):
            raise PeersMissing(
                f"rankstep: rank {', '.join(map(str, obstacle.absent))} did not take up this call "
                f"within {seconds:g} s (RANKSTEP_PEER_TIMEOUT), so no rank has paused or resumed "
                "for it. Send it to all servers at once, not in turn"
            )

    def _look(self, purpose: str, own_ticket: str) -> _Obstacle | None:
        present: dict[int, str] = {}
        refusals: dict[str, str] = {}
        # Since this rank came, so that a peer that gave up a moment before it is not blamed.
        seen: set[int] = set()
        for rank, action, text, ticket in self._store.read(self._key):
            if action == "refuses":
                refusals.setdefault(ticket, text)
                present = {peer: its for peer, its in present.items() if its != ticket}
            elif action == "left":
                present.pop(rank, None)
            elif text == purpose and ticket not in refusals:
                present[rank] = ticket
                if len(present) == self._size:
                    return None
                seen = set(present) if rank == self._rank else seen | {rank}
        peers = set(range(self._size)) - {self._rank}
        return _Obstacle(sorted(peers - seen or peers - set(present)), refusals.get(own_ticket))

    def _pass(self) -> None:
        self._store.release(self._key, [self._key], self._size)
        self._number += 1

    @property
    def _key(self) -> str:
        return f"rankstep/meeting/{self._number}"
