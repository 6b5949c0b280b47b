"""The ranks that want their wave to end agree, in the store, whether it votes after this step.

The first rank to write the step's choice makes it for all who have posted. It can choose a vote
only if every rank has posted, and a rank that has posted always reads the choice. So all vote or
none does, however far a host runs ahead of its device. ci/model/early_vote.pml checks this.
"""

from __future__ import annotations

from rankstep.engines.vllm.fixes.turns.brief_wait import wait_briefly
from rankstep.engines.vllm.upstream import TCPStore

_SKIP, _FORWARD, _VOTE, _GO_ON = "skip", "forward", "vote", "go on"


class VoteChoice:
    """The ranks' choice, at one step, of whether to vote early."""

    def __init__(self, store: TCPStore, size: int, step: int, grace_seconds: float) -> None:
        """Post this rank's wish, before the step's forward."""
        self._store, self._size = store, size
        self._count_key, self._choice_key = (f"rankstep/stop/{step}/{k}" for k in ("n", "choice"))
        posts = store.add(self._count_key, 1)
        self.opened_here: bool = posts == 1
        self._full = posts == size or wait_briefly(self._all_have_posted, grace_seconds)
        self.skips_forward = self._choose("", _SKIP if self._full else _FORWARD) == _SKIP

    def votes(self) -> bool:
        """Asked once, after the forward, by when the slower ranks have mostly posted."""
        if self.skips_forward:
            return True
        full = self._full or self._all_have_posted()
        return self._choose(_FORWARD, _VOTE if full else _GO_ON) == _VOTE

    def clear(self) -> None:
        """Only after an all-reduce, which shows that no rank still reads these keys."""
        self._store.delete_key(self._count_key)
        self._store.delete_key(self._choice_key)

    def _all_have_posted(self) -> bool:
        return bool(self._store.add(self._count_key, 0) == self._size)

    def _choose(self, undecided: str, proposal: str) -> str:
        return bytes(self._store.compare_set(self._choice_key, undecided, proposal)).decode()
