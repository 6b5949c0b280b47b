"""Posts, meetings and the roll call, among threads that share a real torch store."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from rankstep.engines.trtllm.fixes.tuning.mailbox import StoreMailbox
from rankstep.engines.trtllm.fixes.tuning.stage import Stage, _call_roll
from rankstep.tuning.deputy import Deputy
from rankstep.tuning.mailbox import LogMailbox
from rankstep.tuning.peers import Peers, RanksDiverged
from rankstep.tuning.votes import CacheReport, Votes


def run_ranks(*programs):
    store, size = HashStore(), len(programs)

    def run(rank):
        try:
            return programs[rank](Peers(StoreMailbox(store, rank, range(size)), rank, range(size)))
        except RanksDiverged as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size))), store


def test_meeting_gives_all_ranks_the_same_and_leaves_no_key():
    results, store = run_ranks(*[lambda peers: peers.meet("x", peers.rank * 2)] * 3)
    assert results == [{0: 0, 1: 2, 2: 4}] * 3
    assert store.num_keys() == 0


def test_optional_meeting_gives_way():
    early, late = run_ranks(
        lambda peers: [peers.meet("extra", optional=True), peers.meet("end", "a")],
        lambda peers: peers.meet("end", "b"),
    )[0]
    assert early == [{}, late]
    assert late == {0: "a", 1: "b"}


def test_ranks_at_different_meetings_all_raise():
    errors, _ = run_ranks(lambda peers: peers.meet("op a"), lambda peers: peers.meet("op b"))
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

    assert run_ranks(waits, fails)[0] == [{0: 0, 1: 1}] * 2


def test_rank_that_comes_too_late_to_the_roll_call_stays_stock_too(monkeypatch):
    monkeypatch.setenv("RANKSTEP_PEER_TIMEOUT", "0.05")
    gave_up = threading.Event()

    def early(peers):
        objection = _call_roll(peers)
        gave_up.set()
        return objection

    def late(peers):
        gave_up.wait()
        return _call_roll(peers)

    assert run_ranks(early, late)[0] == ["rank 1 gave no sign of rankstep in 0.05 s"] * 2


def test_ranks_that_wait_in_different_votes_abstain_from_each_other_and_stay_in_step():
    def voting(*families):
        def program(peers):
            stage, teams = Stage(peers), []
            for family in (*families, None, "b"):
                if family is None:
                    peers.meet("the middle")
                    continue
                vote = stage.deputy.votes.cast(family, CacheReport([], {}))
                reports = peers.wait(vote, peers.others)
                teams.append([rank for rank in reports if reports[rank].lacking is not None])
            return teams

        return program

    teams, _ = run_ranks(voting("a", "b"), voting("b", "b"), voting())
    assert teams[0][0] == [0]
    assert [own[-1] for own in teams] == [[0, 1, 2]] * 3


def test_roll_call_is_in_the_format_of_the_first_release():
    store = HashStore()
    old = StoreMailbox(store, 1, range(2))
    old.send(pickle.dumps((0, "hello", "rankstep 0.1.0 with tuner-vote", False)))
    objection = _call_roll(Peers(StoreMailbox(store, 0, range(2)), 0, range(2)))
    assert objection == "rank 1 runs rankstep 0.1.0 with tuner-vote"
    epoch, tag, _, waits = pickle.loads(old.receive_from(0))
    assert (epoch, tag, waits) == (0, "hello", False)


class CountingStore:
    def __init__(self, store):
        self.store, self.calls = store, 0

    def __getattr__(self, name):
        self.calls += 1
        return getattr(self.store, name)


@pytest.mark.parametrize("size", [2, 64])
def test_log_takes_as_few_calls_for_any_size_and_does_not_grow(size):
    store = HashStore()
    stores = [CountingStore(store) for _ in range(size)]
    boxes = [LogMailbox(stores[rank], "log", rank, size) for rank in range(size)]
    for turn in range(10):
        for box in boxes:
            box.send(bytes([turn]))
        for rank, box in enumerate(boxes):
            assert list(box.receive()) == [(r, bytes([turn])) for r in range(size) if r != rank]
    assert max(each.calls for each in stores) <= 10 * 7
    assert store.num_keys() <= 2 * size + 1


def test_log_does_not_wait_for_a_message_that_is_only_numbered():
    store = HashStore()
    sender, reader = (LogMailbox(store, "log", rank, 2) for rank in range(2))
    sender.send(b"first")
    store.add("log", 1)
    sender.send(b"third")
    assert [*reader.receive(), *reader.receive()] == [(0, b"first")]


class ScriptedDeputy(Deputy):
    is_stuck = False

    def _cache(self):
        return {}

    def _is_dismissed(self):
        return False

    def _is_blocked(self):
        return self.is_stuck


def test_blocked_rank_abstains_only_when_no_other_can_move():
    store = HashStore()
    peers = [Peers(LogMailbox(store, "log", rank, 3), rank, range(3)) for rank in range(3)]
    voter, blocked, late = (ScriptedDeputy(each, Votes(each, dict), 1, 2) for each in peers)
    vote = voter.votes.cast("op", CacheReport([], {}))

    def heard_after_ticks():
        for deputy in (blocked, late) * 5:
            deputy._answer({})
        peers[0].poll()
        return sorted(peers[0].heard(vote))

    blocked.is_stuck = True
    assert heard_after_ticks() == [0]
    late.is_stuck = True
    assert heard_after_ticks() == [0, 1, 2]
