"""The non-blocking barrier, on a real TCPStore."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstep.fixes.vllm.turns.meeting import Meeting

SIZE = 3


@pytest.fixture(scope="module")
def stores():
    from torch.distributed import TCPStore

    host = TCPStore("127.0.0.1", 0, is_master=True)
    return [host, *(TCPStore("127.0.0.1", host.port) for _ in range(SIZE - 1))]


@given(moves=st.lists(st.tuples(st.integers(0, SIZE - 1), st.booleans()), max_size=20))
def test_meeting_is_full_only_when_all_are_present_at_once(stores, moves):
    name, present, flags = uuid.uuid4().hex, {}, {}
    for rank, flag in moves:
        if rank not in present:
            present[rank], flags[rank] = Meeting(stores[rank], rank, SIZE, name, flag), flag
        elif present[rank].leave():
            assert len(present) < SIZE
            del present[rank], flags[rank]
        for meeting in present.values():
            meeting.look()
            assert (meeting.full, meeting.flags) == (len(present) == SIZE, sum(flags.values()))


def test_ranks_that_leave_as_the_last_arrives_agree_on_the_outcome(stores):
    start = threading.Barrier(SIZE)

    def leave(meeting):
        start.wait()
        return meeting.leave()

    with ThreadPoolExecutor(SIZE) as pool:
        for attempt in range(300):
            waiting = [Meeting(stores[r], r, SIZE, f"race-{attempt}", False) for r in (0, 1)]
            leaving = [pool.submit(leave, meeting) for meeting in waiting]
            start.wait()
            last = Meeting(stores[2], 2, SIZE, f"race-{attempt}", False)
            assert [future.result() for future in leaving] == [not last.full] * 2
            assert stores[0].add(last.key, 0) == (SIZE if last.full else 1)


def test_late_rank_learns_that_the_meeting_was_called_off(stores):
    assert Meeting(stores[0], 0, SIZE, "off", True).leave(call_off=True)
    late = [Meeting(stores[rank], rank, SIZE, "off", False) for rank in (1, 2)]
    assert [(meeting.called_off, meeting.full) for meeting in late] == [(True, False)] * 2


def test_rank_that_gave_up_just_before_is_not_named(stores):
    first, second = (Meeting(stores[rank], rank, SIZE, "names", False) for rank in (0, 1))
    # `set` does not wait for the store; a later answer on the same connection does.
    first.look()
    assert second.absentees() == [2]
    first.leave()
    assert second.absentees() == [2]
