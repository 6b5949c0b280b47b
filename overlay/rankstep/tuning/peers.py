"""Tagged posts among the ranks that tune together, and ways to wait for them."""

from __future__ import annotations

import os
import pickle
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from typing import Any

from rankstep.tuning.mailbox import Mailbox
from rankstep.tuning.progress import Progress

RECEIVED = "received"
# The subject of a meeting for an op begins so.
OP = "op "
_FAILED = "failed"
_STATUS = "status"
_NO_NAP_SECONDS = 0.005
_LONGEST_NAP = 0.002


class RanksDiverged(RuntimeError):
    """The ranks cannot go on together. It is raised on each that would otherwise wait for ever."""


def name_ranks(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)))}"


class Peers:
    """One rank's link to the others."""

    def __init__(self, mailbox: Mailbox, rank: int, ranks: range) -> None:
        self.rank, self.ranks = rank, ranks
        self.others = [other for other in ranks if other != rank]
        self.progress = Progress()
        self.any_thread = mailbox.any_thread
        # What each rank's watchdog said last, and when that arrived.
        self.statuses: dict[int, tuple[float, Any]] = {}
        self._mailbox = mailbox
        self.lock = threading.RLock()
        self._epoch = 0
        self._meetings = 0
        self._inbox: dict[tuple[int, Hashable], dict[int, Any]] = defaultdict(dict)
        self._closed: set[tuple[int, Hashable]] = set()
        # Called again and again during a wait, with the posts that have come for it.
        self.while_waiting: Callable[[dict[int, Any]], None] = lambda _: None

    def new_epoch(self) -> None:
        """Forget the posts so far. All ranks do so at the same points, whatever happened before."""
        with self.lock:
            self._epoch += 1
            self._meetings = 0
            self._closed.clear()
            for address in [address for address in self._inbox if address[0] < self._epoch]:
                del self._inbox[address]

    def post(self, tag: Hashable, payload: object) -> None:
        with self.lock:
            self._inbox[self._epoch, tag][self.rank] = payload
            self._send((self._epoch, tag, payload))

    def post_failure(self, error: BaseException) -> None:
        self.post(_FAILED, repr(error)[:300])

    def post_status(self, status: object) -> None:
        with self.lock:
            self._send((self._epoch, _STATUS, status))

    def close(self, tag: Hashable) -> dict[int, Any]:
        """What was posted under `tag`, in the order of the ranks. Later posts are dropped."""
        with self.lock:
            self._closed.add((self._epoch, tag))
            return dict(sorted(self._inbox.pop((self._epoch, tag), {}).items()))

    def heard(self, tag: Hashable) -> dict[int, Any]:
        with self.lock:
            return dict(self._inbox.get((self._epoch, tag), {}))

    def open_tags(self) -> list[Hashable]:
        with self.lock:
            return [tag for epoch, tag in self._inbox if epoch == self._epoch]

    def poll(self) -> None:
        with self.lock:
            for rank, data in self._mailbox.receive():
                epoch, tag, payload, _ = pickle.loads(data)
                if tag == _STATUS:
                    self.statuses[rank] = time.monotonic(), payload
                elif epoch >= self._epoch and (epoch, tag) not in self._closed:
                    self._inbox[epoch, tag][rank] = payload

    def wait(
        self,
        tag: Hashable,
        ranks: Collection[int],
        give_up: Callable[[list[int], float], bool] = lambda missing, seconds: False,
    ) -> dict[int, Any]:
        """Wait until `ranks` have posted under `tag`, and close it."""
        started = time.monotonic()
        try:
            while True:
                with self.lock:
                    self.poll()
                    self.while_waiting(heard := self.heard(tag))
                missing = self.progress.awaited = [rank for rank in ranks if rank not in heard]
                seconds = time.monotonic() - started
                if not missing or give_up(missing, seconds):
                    return self.close(tag)
                for rank, error in self.heard(_FAILED).items():
                    if rank in missing:
                        raise RanksDiverged(f"rank {rank} left the warm-up with {error}")
                # A nap costs more than a short wait does, and later at most 1% of the wait.
                if seconds > _NO_NAP_SECONDS:
                    time.sleep(min(seconds / 100, _LONGEST_NAP))
                else:
                    os.sched_yield()
        finally:
            self.progress.awaited = []

    def confirm(self, tag: Hashable, ranks: Collection[int]) -> None:
        """Stay until `ranks` have this rank's post. MPI moves data only inside MPI calls."""
        self.post((tag, RECEIVED), None)
        self.wait((tag, RECEIVED), ranks)
        while not self._has_delivered(ranks):
            time.sleep(0)

    def meet(
        self, subject: str, payload: object = None, *, optional: bool = False
    ) -> dict[int, Any]:
        """Wait for all ranks, and return what each brought.

        Where they came for different subjects, those for whom it is `optional` go on with an
        empty answer, and the rest meet again. If none can go on, all raise.
        """
        while True:
            with self.progress.at(f"the meeting for {subject}"):
                tag = self._attend(subject, optional, payload)
                posts = self.wait(tag, self.others)
                self.confirm(tag, self.others)
            if all(post[0] == subject for post in posts.values()):
                return {rank: post[2] for rank, post in posts.items()}
            if optional:
                return {}
            if not any(post[1] for post in posts.values()):
                places = "; ".join(f"rank {rank} is at {post[0]}" for rank, post in posts.items())
                raise RanksDiverged(f"the ranks have to tune in step, but {places}")

    def invitations(self) -> list[Any]:
        """What peers have brought to a meeting for an op, if all could go on without this rank."""
        with self.lock:
            posts = self.heard(("meeting", self._meetings)).values()
        is_optional = all(post[0].startswith(OP) and post[1] for post in posts)
        return [post[2] for post in posts if is_optional]

    def decline(self) -> None:
        with self.lock:
            tag = self._attend("no meeting", True, None)
            self.post((tag, RECEIVED), None)
            self.close(tag)
            self.close((tag, RECEIVED))

    def _attend(self, subject: str, optional: bool, payload: object) -> Hashable:
        with self.lock:
            tag = "meeting", self._meetings
            self._meetings += 1
            self.post(tag, (subject, optional, payload))
        return tag

    def _send(self, message: tuple[int, Hashable, object]) -> None:
        # rankstep 0.1 reads a fourth field, and has to understand the roll call.
        self._mailbox.send(pickle.dumps((*message, False)))

    def _has_delivered(self, ranks: Collection[int]) -> bool:
        with self.lock:
            return self._mailbox.has_delivered(ranks)
