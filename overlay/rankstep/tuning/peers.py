"""The protocol among ranks that tune together: posts, votes and meetings, and its channels.

It uses no collective. One would share a communicator with the model's own, could pair with one of
those, and could not say who is missing.

A rank that is about to wait for its peers opens a *vote*, and decides by itself when to go on: once
each peer has come, has posted what the voter wants, or has answered that it is absent.
"""

import os
import pickle
import sys
import threading
import time
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

_ABSENT, _CLOSED, _FAILED = "absent", "closed", "failed"
_NO_NAP_SECONDS = 0.005
_LONGEST_NAP = 0.002
# Is given the ranks that are missing, and the seconds waited so far.
GiveUp = Callable[[list[int], float], bool]
# A longer gap between two looks means that the job was suspended.
_LONGEST_STEP = 1.0
# Above the engine's tags and below MPI's lowest limit. The group's size is added, because a reused
# worker can meet the same peer in another group.
_FIRST_TAG = 31_000
# Stands in a store's log where a message was not written in time.
_SKIPPED = b"-"


class Channel(Protocol):
    """Carries messages to all ranks, the sender included. No call waits for a rank.

    A sender gets its own messages at its next `receive`, whatever the other ranks do.
    """

    any_thread: bool
    # Whether all ranks get all messages in one order. Those of one sender always keep theirs.
    is_ordered: bool

    def send(self, data: bytes) -> None: ...
    def receive(self) -> Iterator[tuple[int, bytes]]: ...
    def has_sent(self, ranks: Collection[int]) -> bool: ...


class RanksDiverged(RuntimeError):
    """The ranks cannot go on together. It is raised on each that would otherwise wait for ever."""


class Vote(NamedTuple):
    """The tag of one vote."""

    subject: Hashable
    number: int


class Ballot(NamedTuple):
    """What a rank brings to a vote."""

    data: Any
    # The voter does not wait for a peer that has posted under one of these tags.
    wants: tuple[Hashable, ...] = ()
    # Of two ranks that wait for each other in different votes, the higher goes on first.
    priority: int = 0
    # The cache entries that the voter would use. A blocked peer with the same has nothing to add.
    entries: Mapping[Any, Any] = {}


def _never(missing: list[int], seconds: float) -> bool:
    return False


def name_ranks(ranks: Collection[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}"


class Peers:
    """One rank's link to the others. Any of its threads may use it."""

    def __init__(self, channel: Channel, rank: int, ranks: range) -> None:
        self.channel, self.rank, self.ranks = channel, rank, ranks
        self.lock = threading.RLock()
        # The ranks that the tuning thread waits for.
        self.awaited: list[int] = []
        self._heard_at = dict.fromkeys(ranks, time.monotonic())
        self._epoch = 0
        # By epoch, tag and rank. A peer may be an epoch ahead.
        self._posts: dict[int, dict[Hashable, dict[int, Any]]] = defaultdict(dict)
        self._numbers: Counter[Hashable] = Counter()
        self._latest_votes: dict[int, Vote] = {}

    def new_epoch(self) -> None:
        """Forget the posts so far. All ranks do so at the same points, whatever happened before."""
        with self.lock:
            self._posts.pop(self._epoch, None)
            self._epoch += 1
            self._numbers.clear()

    def post(self, posts: Mapping[Any, object]) -> None:
        """Send a payload for each tag. Like any other, a post is heard only after a poll."""
        with self.lock:
            self.channel.send(pickle.dumps((self._epoch, posts)))

    def post_failure(self, error: BaseException) -> None:
        """Make the peers raise where they would wait for this rank."""
        self.post({_FAILED: repr(error)[:300]})

    def heard(self, tag: Hashable) -> dict[int, Any]:
        """Each rank's latest post under `tag`, in the order of their arrival."""
        with self.lock:
            return dict(self._posts[self._epoch].get(tag, {}))

    def silence_of(self, rank: int) -> float:
        return time.monotonic() - self._heard_at[rank]

    def poll(self) -> None:
        with self.lock:
            for rank, data in self.channel.receive():
                self._heard_at[rank] = time.monotonic()
                epoch, posts = pickle.loads(data)
                for tag, payload in posts.items() if epoch >= self._epoch else ():
                    self._posts[epoch].setdefault(tag, {})[rank] = payload
                    if isinstance(tag, Vote):
                        self._note_ballot(self._posts[epoch], tag, rank)

    def _note_ballot(self, posts: dict[Hashable, dict[int, Any]], vote: Vote, rank: int) -> None:
        self._latest_votes[rank] = vote
        # The last ballot closes the vote, so that a rank which gives up just too late sees that.
        if self.channel.is_ordered and len(posts[vote]) == len(self.ranks):
            posts.setdefault((vote, _CLOSED), {-1: self.ranks})

    def wait(
        self, tag: Hashable, ranks: Collection[int], give_up: GiveUp = _never, unless: Hashable = ""
    ) -> dict[int, Any]:
        """Wait until each of `ranks` has posted under `tag` or `unless`. Sorted by rank."""
        self._wait_until(lambda: {*ranks} - {*self.heard(tag), *self.heard(unless)}, give_up)
        return dict(sorted(self.heard(tag).items()))

    def exchange(self, tag: Hashable, payload: object, ranks: Collection[int]) -> dict[int, Any]:
        """An allgather among `ranks`. It raises RanksDiverged if one of them has failed."""
        self.post({tag: payload})
        posts = self.wait(tag, ranks)
        self._flush(ranks)
        return posts

    def meet(self, subject: str, data: object = None, *, optional: bool = False) -> dict[int, Any]:
        """Wait for all ranks, and return what each brought.

        Where they came for different subjects, those for whom it is `optional` go on with an
        empty answer, and the rest meet again. If none can go on, all raise RanksDiverged.
        """
        while True:
            self._numbers["meeting"] += 1
            tag = "meeting", self._numbers["meeting"]
            posts = self.exchange(tag, (subject, optional, data), self.ranks)
            if all(post[0] == subject for post in posts.values()):
                return {rank: post[2] for rank, post in posts.items()}
            if optional:
                return {}
            if not any(post[1] for post in posts.values()):
                places = "; ".join(f"rank {rank} is at {post[0]}" for rank, post in posts.items())
                raise RanksDiverged(f"the ranks have to tune in step, but {places}")

    def vote(self, subject: Hashable, own: Ballot, give_up: GiveUp) -> tuple[Vote, dict[int, Any]]:
        """Wait for the ranks that come to `subject`, and return the vote with each one's data.

        The first voter to stop waiting closes the vote, and names those that take part. A rank that
        came just too late is not among them. On an ordered channel all voters get the same answer.
        On another they can differ about a rank that comes in the moment of the closing.
        """
        while self.heard(((vote := Vote(subject, self._numbers[subject])), _CLOSED)):
            self._numbers[subject] += 1
        self._numbers[subject] += 1
        self.post({vote: own})

        def missing() -> set[int]:
            ballots, answers = self.heard(vote), self.heard((vote, _ABSENT))
            # An answer holds only until the next ballot, whose sender may have freed that rank.
            absent = [rank for rank, count in answers.items() if count == len(ballots)]
            rest = set(self.ranks).difference(ballots, absent, *map(self.heard, own.wants))
            return set() if self.heard((vote, _CLOSED)) else rest | ({self.rank} - set(ballots))

        self._wait_until(missing, give_up, own.priority)
        if len(came := list(self.heard(vote))) < len(self.ranks):
            self.post({(vote, _CLOSED): came})
            self.poll()
        team = next(iter(self.heard((vote, _CLOSED)).values()), came)
        ballots = self.wait(vote, team)
        self._flush(team if self.rank in team else ())
        return vote, {rank: ballots[rank].data for rank in sorted(team)}

    def open_votes(self) -> dict[Vote, dict[int, Ballot]]:
        """The votes that wait for this rank, with their ballots."""
        with self.lock:
            votes = {vote: self.heard(vote) for vote in set(self._latest_votes.values())}
            return {
                vote: ballots
                for vote, ballots in votes.items()
                if ballots and self.rank not in ballots and not self.heard((vote, _CLOSED))
            }

    def answer_absent(self, vote: Vote, ballots: Collection[int]) -> None:
        """Tell the voters that this rank cannot come until they have gone on."""
        if self.heard((vote, _ABSENT)).get(self.rank) != len(ballots):
            self.post({(vote, _ABSENT): len(ballots)})

    def _wait_until(
        self, find_missing: Callable[[], set[int]], give_up: GiveUp = _never, priority: int = -1
    ) -> None:
        started = time.monotonic()
        try:
            # Asked before the first poll too, because a poll of a store is a round trip.
            while find_missing():
                with self.lock:
                    self.poll()
                    missing = self.awaited = sorted(find_missing())
                    self._give_way(missing, priority)
                seconds = time.monotonic() - started
                if not missing or give_up(missing, seconds):
                    return
                for rank, error in self.heard(_FAILED).items():
                    if rank in missing and rank != self.rank:
                        raise RanksDiverged(f"rank {rank} left the warm-up with {error}")
                # A nap costs more than a short wait does, and later at most 1% of the wait.
                if seconds > _NO_NAP_SECONDS:
                    time.sleep(min(seconds / 100, _LONGEST_NAP))
                else:
                    os.sched_yield()
        finally:
            self.awaited = []

    def _give_way(self, missing: list[int], priority: int) -> None:
        """A rank that waits for a voter may be in a cycle of waits.

        Each such rank answers all votes but those below its own, so the highest always ends.
        """
        votes = self.open_votes()
        if any(rank in ballots for ballots in votes.values() for rank in missing):
            for vote, ballots in votes.items():
                if max(ballot.priority for ballot in ballots.values()) >= priority:
                    self.answer_absent(vote, ballots)

    def _flush(self, ranks: Collection[int]) -> None:
        """MPI moves data only inside MPI calls, and this rank may go on to wait for its device."""
        self._wait_until(lambda: set() if self.channel.has_sent(ranks) else {self.rank})


class Monitor:
    """A thread that tells the voters when this rank is blocked, and so cannot come.

    It only shortens waits, or ends some that stock never ends. Native code can hold the GIL while
    it waits for a peer, as DeepEP's dispatch does, so nothing that works on stock may need it.
    """

    def __init__(
        self, peers: Peers, tick: float, patience: float, is_needed: Callable[[], bool]
    ) -> None:
        """A rank counts as absent once it has been blocked for `patience` seconds."""
        self.peers, self.patience = peers, patience
        self.places: list[str] = []
        self._tick, self._is_needed = tick, is_needed
        self._is_running, self._thread = False, 0
        self._moves = self._timings = 0
        self._still = self._blocked = 0.0
        self._ballots_seen: object = None

    def start(self) -> None:
        """Call it from the thread that tunes. The monitor ends when it is not needed."""
        with self.peers.lock:
            self._thread = threading.get_ident()
            if self.peers.channel.any_thread and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="rankstep-monitor", daemon=True).start()

    @contextmanager
    def at(self, place: str, *, is_timing: bool = False) -> Iterator[None]:
        """The monitor keeps out of a timing that moves: it could spoil the capture of its graph."""
        with self.peers.lock:
            self.places.append(place)
            self._moves += 1
            self._timings += is_timing
        try:
            yield
        finally:
            self.places.remove(place)
            self._moves += 1
            self._timings -= is_timing

    def _run(self) -> None:
        while True:
            moves, before = self._moves, time.monotonic()
            time.sleep(self._tick)
            with self.peers.lock:
                self._is_running = self._is_needed()
                if not self._is_running:
                    return
                seconds = min(time.monotonic() - before, _LONGEST_STEP)
                self._still += seconds
                if moves != self._moves:
                    self._still = self._blocked = 0.0
                try:
                    if self._may_look():
                        self._look(seconds)
                except RuntimeError:
                    # A channel that has failed is for the tuning thread to report.
                    self._is_running = False
                    return

    def _may_look(self) -> bool:
        return not self._timings or self._still > self.patience

    def _look(self, seconds: float, is_asked: bool = False) -> None:
        self.peers.poll()
        votes = self.peers.open_votes()
        is_blocked = bool(votes or self._blocked or is_asked) and self._is_blocked()
        self._blocked = self._blocked + seconds if is_blocked else 0.0
        # A new voter may just have joined the collective that blocks this rank, so look once more.
        seen, self._ballots_seen = self._ballots_seen, [(v, len(votes[v])) for v in votes]
        is_long = self._blocked > self.patience and seen == self._ballots_seen
        for vote, ballots in votes.items():
            if is_long or (is_blocked and all(map(self._has_same, ballots.values()))):
                self.peers.answer_absent(vote, ballots)

    def _is_blocked(self) -> bool:
        # Late, so that a job in which no rank ever waits does not load the recorder.
        from rankstep.recorder import activity

        doing = activity.classify(activity.stack_of(self._thread))
        return doing in (activity.IN_COLLECTIVE, activity.FOR_DEVICE)

    def _has_same(self, ballot: Ballot) -> bool:
        return False


class MpiChannel:
    """Sends each rank a copy, by MPI's point-to-point messages."""

    is_ordered = False

    def __init__(self, communicator: Any, rank: int, ranks: range) -> None:
        self._mpi, self._communicator = sys.modules["mpi4py.MPI"], communicator
        self._rank, self._tag = rank, _FIRST_TAG + len(ranks)
        self._own: deque[bytes] = deque()
        # With their buffers, which have to outlive them.
        self._sends = {other: deque[tuple[Any, bytes]]() for other in ranks if other != rank}
        self._receives: dict[int, tuple[Any, bytearray]] = {}
        self.any_thread = bool(self._mpi.Query_thread() == self._mpi.THREAD_MULTIPLE)

    def send(self, data: bytes) -> None:
        self._own.append(data)
        # MPI sends only a small message without the sender's later help.
        data = zlib.compress(data, 1)
        for rank, sends in self._sends.items():
            self._is_empty(sends)
            sends.append((self._communicator.Isend(data, rank, self._tag), data))

    def receive(self) -> Iterator[tuple[int, bytes]]:
        for rank in self._sends:
            while self._has_message(rank):
                yield rank, zlib.decompress(self._receives.pop(rank)[1])
        while self._own:
            yield self._rank, self._own.popleft()

    def has_sent(self, ranks: Collection[int]) -> bool:
        return all(self._is_empty(self._sends[rank]) for rank in ranks if rank != self._rank)

    def _has_message(self, rank: int) -> bool:
        # A large message needs its sender's help, so even one that has begun is not waited for.
        if rank not in self._receives:
            status = self._mpi.Status()
            if not (message := self._communicator.Improbe(rank, self._tag, status)):
                return False
            buffer = bytearray(status.Get_count(self._mpi.BYTE))
            self._receives[rank] = message.Irecv(buffer), buffer
        return bool(self._receives[rank][0].Test())

    def _is_empty(self, sends: deque[tuple[Any, bytes]]) -> bool:
        while sends and sends[0][0].Test():
            sends.popleft()
        return not sends


class StoreChannel:
    """One numbered log in a store of torch's. A rank makes as few calls for 64 peers as for one.

    A sender takes a number and then writes, and may stall or die in between. A rank whose own
    message comes later marks such a number as skipped, and its sender has to take another.
    """

    any_thread = is_ordered = True

    def __init__(self, store: Any, prefix: str, rank: int, ranks: range) -> None:
        # A TCPStore client serves one call at a time, and the engine's may be in a long wait.
        self._store = store.clone() if hasattr(store, "clone") else store
        self._prefix, self._rank = prefix, rank
        # How many messages each rank is known to have read.
        self._read = dict.fromkeys(ranks, 0)
        self._own: deque[int] = deque()
        self._last_written = -1

    def send(self, data: bytes) -> None:
        message, written = pickle.dumps((self._rank, self._read[self._rank], data)), _SKIPPED
        while written == _SKIPPED:
            self._own.append(self._store.add(self._prefix, 1) - 1)
            written = self._store.compare_set(self._key(self._own[-1]), "", message)
        self._last_written = self._own[-1]
        while self._own[0] < min(self._read.values()):
            self._store.delete_key(self._key(self._own.popleft()))

    def receive(self) -> Iterator[tuple[int, bytes]]:
        first = self._read[self._rank]
        up_to_own = self._last_written + 1 - first
        if up_to_own <= 0 and not self._store.check([self._key(first)]):
            return
        keys = list(map(self._key, range(first, self._store.add(self._prefix, 0))))
        # Reading would wait for a message that is only numbered.
        if len(keys) > 1 and not self._store.check(keys):
            keys = keys[: max(up_to_own, 1)]
            if len(keys) > 1 and not self._store.check(keys):
                for key in keys[:-1]:
                    self._store.compare_set(key, "", _SKIPPED)
        for message in self._store.multi_get(keys):
            self._read[self._rank] += 1
            if message == _SKIPPED:
                continue
            sender, read, data = pickle.loads(message)
            self._read[sender] = max(read, self._read[sender])
            yield sender, data

    def has_sent(self, ranks: Collection[int]) -> bool:
        return True

    def _key(self, number: int) -> str:
        return f"{self._prefix}/{number}"
