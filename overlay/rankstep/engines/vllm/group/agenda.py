"""One order for the ticketed calls of all front ends, and the step at which they run.

The agenda is a row of slots in the store. Between two forwards it is *open*: the first rank to
write a slot puts a call there, or closes the agenda. A rank steps only after it has read every
slot up to the close, so no rank waits for another to begin a call. The agenda is open whenever no
wave runs. Within a wave it opens only at a step that all ranks have agreed on.

A slot is also the log of how its call has ended on each rank.
"""

from rankstep.engines.vllm.failure_log import LONGEST_TEXT
from rankstep.engines.vllm.store import BRIEF_SECONDS, STEPS_WITH_A_WAIT, Row, Store, wait_until


class Agenda:
    """One rank's place in the row. A step is vLLM's count of the forwards in this wave."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._row = Row(store, "agenda", size)
        self.is_open = True
        # Whether it last opened within a wave, so that every rank is running.
        self.in_wave = False
        # The last call's slot, and whether the rank that wrote it was shutting down.
        self.slot, self.is_refused = "", False
        self._closed_at = self._first_offer = 0
        # The step past which this rank will not go without another look at the store.
        self._offer: int | None = None
        self._agreed: int | None = None

    def next_call(self, own: str, step: int, *, refuses: bool = False) -> str:
        """Propose a call, or "" to close. Return what holds for all."""
        self.slot = self._row.key
        chosen, self.is_refused = self._store.begin(self.slot, own, refuses)
        self._row.advance()
        self.is_open, self._closed_at = bool(chosen), step
        return str(chosen)

    def post_outcome(self, slot: str, error: str, *, waits: bool = False) -> None:
        self._store.post(slot, self._rank, error[:LONGEST_TEXT], waits)

    def read_outcomes(self, slot: str) -> dict[int, tuple[str, bool]]:
        """Return what each rank that has ended the call has posted, in that order."""
        return {rank: (error, waits) for rank, error, waits in self._store.read(slot)[1:]}

    def open(self, *, in_wave: bool) -> None:
        self._row.advance()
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
            if not (waited < STEPS_WITH_A_WAIT and wait_until(self._look, BRIEF_SECONDS)):
                # Further ahead each time, so that a long wait leaves a short log.
                self._make_offer(step + 1 + waited // 4)
                self._look()
        if self._agreed == step:
            self.open(in_wave=True)

    def _make_offer(self, step: int) -> None:
        self._offer = step
        self._store.post(self._row.key, self._rank, step)

    def _look(self) -> bool:
        offers = {}
        for rank, step in self._store.read(self._row.key):
            offers[rank] = step
            if len(offers) == self._size:
                self._agreed = max(offers.values())
                return True
        return False
