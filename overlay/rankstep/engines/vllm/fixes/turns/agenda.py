"""One order for the ticketed calls of all front ends, and the step at which they run.

The agenda is a row of slots in the store. Between two forwards it is *open*: the first rank to
write a slot puts a ticket there, or closes the agenda. A rank steps only after it has read every
slot up to the close, so no rank waits for another to begin a call. The agenda is open whenever no
wave runs. Within a wave it opens only at a step that all ranks have agreed on.
"""

from __future__ import annotations

from rankstep.engines.vllm.fixes.turns.brief_wait import (
    BUSY_SECONDS,
    STEPS_WITH_A_WAIT,
    wait_briefly,
)
from rankstep.engines.vllm.fixes.turns.store import Store

_CLOSE = "close"
_SLOTS_RELEASED_AT_ONCE = 16


class Agenda:
    """One rank's place in the row. A step is upstream's count of the forwards in this wave."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._slot = 0
        self.is_open = True
        # Whether it last opened within a wave, so that every rank is running.
        self.in_wave = False
        self._closed_at = self._first_offer = 0
        # The step past which this rank will not go without another look at the store.
        self._offer: int | None = None
        self._agreed: int | None = None

    def next_ticket(self, own: str | None, step: int) -> str | None:
        """Propose a ticket, or else to close. Returns what holds for all; None if it is closed."""
        chosen = self._store.choose(self._key(self._slot), own or _CLOSE)
        self._pass_slot()
        self.is_open, self._closed_at = chosen != _CLOSE, step
        return chosen if self.is_open else None

    def open(self, *, in_wave: bool) -> None:
        self._pass_slot()
        self.is_open, self.in_wave = True, in_wave
        self._offer = self._agreed = None

    def before_forward(self, step: int, has_call: bool) -> None:
        """While it is closed. Opens it if this is the agreed step.

        Each rank that has a call offers a step to stop at, and renews the offer before it goes
        past. Once all have offered, the highest holds: no rank can be beyond it.
        """
        if self._offer is None and has_call:
            # The rank that closed it has gone on to that step's forward.
            self._first_offer = max(step, self._closed_at + 1)
            self._make_offer(self._first_offer)
        if self._agreed is None and self._offer == step:
            waited = step - self._first_offer
            if not (waited < STEPS_WITH_A_WAIT and wait_briefly(self._look, BUSY_SECONDS)):
                # Further ahead each time, so that a long wait leaves a short log.
                self._make_offer(step + 1 + waited // 4)
                self._look()
        if self._agreed == step:
            self.open(in_wave=True)

    def _make_offer(self, step: int) -> None:
        self._offer = step
        self._store.post(self._key(self._slot), self._rank, step)

    def _look(self) -> bool:
        offers = {}
        for rank, step in self._store.read(self._key(self._slot)):
            offers[rank] = step
            if len(offers) == self._size:
                self._agreed = max(offers.values())
                return True
        return False

    def _pass_slot(self) -> None:
        self._slot += 1
        if self._slot % _SLOTS_RELEASED_AT_ONCE == 0:
            spent = range(self._slot - _SLOTS_RELEASED_AT_ONCE, self._slot)
            self._store.release(self._key(self._slot), map(self._key, spent), self._size)

    @staticmethod
    def _key(slot: int) -> str:
        return f"rankstep/agenda/{slot}"
