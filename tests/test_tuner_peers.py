"""Votes, meetings and the monitor, among threads that share a real torch store."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from torch.distributed import FileStore, HashStore, PrefixStore, TCPStore

from rankstep.engines.trtllm.stage import compare_fixes
from rankstep.tuning.peers import Ballot, Monitor, Peers, RanksDiverged, StoreChannel, Vote


def peers_in(store, size):
    ranks = range(size)
    return [Peers(StoreChannel(store, "log", rank, ranks), rank, ranks) for rank in ranks]


def run_ranks(*programs):
    def run(program, peers):
        try:
            return program(peers)
        except RanksDiverged as error:
            return error

    with ThreadPoolExecutor(len(programs)) as pool:
        return list(pool.map(run, programs, peers_in(HashStore(), len(programs))))


def team_of(peers, subject, give_up=lambda *_: False, **ballot):
    return list(peers.vote(subject, Ballot(None, **ballot), give_up)[1])


def test_meeting_gives_all_ranks_the_same():
    assert (
        run_ranks(*[lambda peers: peers.meet("x", peers.rank * 2)] * 3) == [{0: 0, 1: 2, 2: 4}] * 3
    )


def test_optional_meeting_gives_way():
    early, late = run_ranks(
        lambda peers: [peers.meet("extra", optional=True), peers.meet("end", "a")],
        lambda peers: peers.meet("end", "b"),
    )
    assert early == [{}, late]
    assert late == {0: "a", 1: "b"}


def test_ranks_at_different_meetings_all_raise():
    errors = run_ranks(lambda peers: peers.meet("op a"), lambda peers: peers.meet("op b"))
    assert ["rank 0 is at op a; rank 1 is at op b" in str(error) for error in errors] == [True] * 2


def test_failure_reaches_a_waiting_peer_and_the_next_epoch_is_clean():
    def waits(peers):
        with pytest.raises(RanksDiverged, match="rank 1 left the warm-up with MemoryError"):
            peers.meet("end")
        peers.new_epoch()
        return peers.meet("start", 0)

    def fails(peers):
        peers.post_failure(MemoryError())
        peers.new_epoch()
        return peers.meet("start", 1)

    assert run_ranks(waits, fails) == [{0: 0, 1: 1}] * 2


def test_rank_that_names_its_fixes_too_late_stays_stock_too(monkeypatch):
    monkeypatch.setenv("RANKSTEP_PEER_TIMEOUT", "0.05")
    gave_up = threading.Event()

    def early(peers):
        objection = compare_fixes(peers)
        gave_up.set()
        return objection

    def late(peers):
        gave_up.wait()
        return compare_fixes(peers)

    assert run_ranks(early, late) == ["rank 1 gave no sign of rankstep in 0.05 s"] * 2


def test_voter_needs_nothing_more_from_a_rank_that_has_posted_what_it_wants():
    voter, gone = peers_in(HashStore(), 2)
    gone.post({"key": "entry"})
    assert team_of(voter, "op", wants=("key",)) == [0]
    assert voter.heard("key") == {1: "entry"}


def test_ranks_in_different_votes_give_way_and_are_in_step_afterwards():
    def voting(*subjects):
        def program(peers):
            teams = [team_of(peers, subject) for subject in subjects]
            peers.meet("the middle")
            return [*teams, team_of(peers, "b")]

        return program

    teams = run_ranks(voting("a", "b"), voting("b", "b"), voting())
    assert teams[0][0] == [0]
    assert [own[-1] for own in teams] == [[0, 1, 2]] * 3


def test_of_two_that_wait_for_each_other_the_higher_goes_on_and_the_other_waits_for_it():
    assert run_ranks(
        lambda peers: [team_of(peers, "extra", priority=1), team_of(peers, "op")],
        lambda peers: [team_of(peers, "op")],
    ) == [[[0], [0, 1]], [[0, 1]]]


def test_a_cycle_of_three_waits_ends():
    def program(peers):
        # Each waits only for the next one, because the third has posted what it wants.
        peers.post({("key", (peers.rank + 1) % 3): None})
        team = team_of(peers, peers.rank, wants=(("key", peers.rank),), priority=peers.rank % 2)
        peers.meet("the end")
        return team

    assert run_ranks(*[program] * 3) == [[0], [1], [2]]


def test_voters_that_give_up_at_any_moment_agree_on_who_took_part():
    def program(peers):
        rng, outcomes = random.Random(peers.rank), {}
        for subject in range(150):
            peers.meet("the next")
            time.sleep(rng.random() / 1000)
            patience = rng.random() / 500
            vote, team = peers.vote(subject, Ballot(None), lambda _, s, most=patience: s > most)
            outcomes[vote] = list(team)
        return outcomes

    results = run_ranks(*[program] * 3)
    teams = {vote: {tuple(r[vote]) for r in results if vote in r} for r in results for vote in r}
    assert {len(seen) for seen in teams.values()} == {1}
    assert len(set.union(*teams.values())) > 2


def test_voters_agree_although_a_rank_has_stalled_while_it_sent():
    store, teams = HashStore(), []
    first, second, _ = peers_in(store, 3)

    def third_stalls(*_):
        store.add("log", 1)
        return True

    def second_votes(*_):
        teams[:] = teams or [team_of(second, "op", third_stalls)]
        return True

    assert [team_of(first, "op", second_votes), *teams] == [[0, 1], [0, 1]]


class CountingStore:
    def __init__(self, store):
        self.store, self.calls = store, 0

    def clone(self):
        return self

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


@pytest.mark.parametrize("size", [2, 64])
def test_log_takes_as_few_calls_for_any_size_and_does_not_grow(size):
    store = HashStore()
    stores = [CountingStore(store) for _ in range(size)]
    channels = [StoreChannel(stores[rank], "log", rank, range(size)) for rank in range(size)]
    for turn in range(10):
        for channel in channels:
            channel.send(bytes([turn]))
        for channel in channels:
            assert list(channel.receive()) == [(rank, bytes([turn])) for rank in range(size)]
    assert max(each.calls for each in stores) <= 10 * 7
    assert store.num_keys() <= 2 * size + 1


class StallingStore(CountingStore):
    """Runs `meanwhile` once, when its rank has taken a number and has yet to write."""

    def __init__(self, store, meanwhile):
        super().__init__(store)
        self.due = [meanwhile]

    def add(self, key, amount):
        number = self.store.add(key, amount)
        if amount and self.due:
            self.due.pop()()
        return number


@pytest.mark.parametrize("kind", ["hash", "file", "tcp"])
def test_stalled_sender_holds_up_nobody_and_loses_nothing(kind, tmp_path):
    store, heard = (
        {
            "hash": HashStore,
            "file": lambda: FileStore(str(tmp_path / "store")),
            "tcp": lambda: TCPStore("127.0.0.1", 0, is_master=True),
        }[kind](),
        [],
    )
    quick, quiet = (StoreChannel(store, "log", rank, range(3)) for rank in (1, 2))

    def meanwhile():
        quick.send(b"second")
        assert list(quiet.receive()) == [(1, b"first")]
        heard.extend(quick.receive())
        assert heard == [(1, b"first"), (1, b"second")]

    slow = StoreChannel(StallingStore(store, meanwhile), "log", 0, range(3))
    quick.send(b"first")
    slow.send(b"third")
    heard.extend(quick.receive())
    assert heard == [(1, b"first"), (1, b"second"), (0, b"third")]
    assert (list(slow.receive()), list(quiet.receive())) == (heard, heard[1:])
    for channel in [slow, quick, quiet] * 4:
        channel.send(b"more")
        list(channel.receive())
    assert not any(store.check([f"log/{number}"]) for number in range(4))


def test_send_that_has_raised_holds_up_nobody():
    channel = StoreChannel(StallingStore(HashStore(), lambda: 1 / 0), "log", 0, range(1))
    with pytest.raises(ZeroDivisionError):
        channel.send(b"lost")
    assert list(channel.receive()) == []
    channel.send(b"next")
    assert list(channel.receive()) == [(0, b"next")]


def test_channel_speaks_while_its_rank_waits_in_the_same_store():
    server = TCPStore("127.0.0.1", 0, is_master=True)
    store = PrefixStore("job", TCPStore("127.0.0.1", server.port))
    channel = StoreChannel(store, "log", 0, range(1))
    with ThreadPoolExecutor(3) as pool:
        waiting = pool.submit(store.get, "late")
        # The rank's client is taken once a call through it no longer returns.
        while wait([pool.submit(store.check, ["late"])], 0.5).done:
            pass
        try:
            pool.submit(channel.send, b"word").result(30)
            assert not waiting.done()
        finally:
            server.set("job/late", "")
    assert list(channel.receive()) == [(0, b"word")]


class ScriptedMonitor(Monitor):
    is_stuck = False

    def _is_blocked(self):
        return self.is_stuck


def test_blocked_rank_is_absent_only_after_its_patience_and_until_another_rank_comes():
    voter, blocked, late = peers_in(HashStore(), 3)
    monitor, vote = ScriptedMonitor(blocked, 1, 2, lambda: True), Vote("op", 0)
    voter.post({vote: Ballot(None)})

    def answers_after(looks):
        for _ in range(looks):
            monitor._look(1)
        voter.poll()
        return voter.heard((vote, "absent"))

    assert answers_after(5) == {}
    monitor.is_stuck = True
    assert answers_after(2) == {}
    assert answers_after(1) == {1: 1}
    # The late rank has joined the collective, and come to the vote before the blocked one wakes.
    late.post({vote: Ballot(None)})
    assert answers_after(1) == {1: 1}
    assert answers_after(1) == {1: 2}
