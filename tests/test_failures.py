"""A failure on one rank: with a real trainer, and in the rules by which the ranks judge it."""

import json
from types import SimpleNamespace

import pytest

from rankstep.engines.vllm.fixes.failures import board
from rankstep.engines.vllm.fixes.failures.board import Board, Entry
from rankstep.engines.vllm.fixes.turns.rank import EngineRank
from rankstep.engines.vllm.fixes.turns.update import WeightUpdate
from simulated.group import FakeStore
from support import MAIN, NEWEST, in_process, rankstep

LOST = "Connection closed by peer"


@pytest.mark.engine
@pytest.mark.parametrize(
    ("release", "scenarios"),
    [
        (NEWEST, "transfer transfer-retried trainer-dies trainer-absent"),
        (MAIN, "trainer-vanishes"),
    ],
)
def test_transfer_ends_well_or_by_name(release, scenarios, tmp_path):
    words = *scenarios.split(), "--worker", "real", "--record", "--json", "--out", tmp_path
    process = rankstep("stress", *words, release=release)
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(result["races"]["fault"] for result in json.loads(process.stdout)["results"])
    # `diagnose` reads the last scenario's group.
    # What makes `probe` fail is in the records, and no exception's message is.
    said = in_process("diagnose", tmp_path / "overlay/records").stdout
    assert "the ranks fail their callers, because" in said
    assert not any(
        LOST.encode() in path.read_bytes() for path in tmp_path.glob("overlay/records/*")
    )


@pytest.mark.parametrize(
    ("calls", "bars_forwards"),
    [
        ("start", True),
        ("start update finish", False),
        ("start!!", False),
        ("start! finish!", True),
        ("start start!! update finish", False),
        ("start update! finish!", True),
        ("start update!! finish", True),
        ("start update finish!!", True),
        ("start update! finish! start update finish", False),
        ("finish!!", False),
        ("update!", True),
        ("update!!", True),
        ("update! update", False),
        ("reload!!", False),
        ("reload! reload", False),
    ],
)
def test_weights_are_whole_only_after_an_update_that_went_well_everywhere(calls, bars_forwards):
    """Each `!` is one of the two ranks that fails the call."""
    update = WeightUpdate()
    update.is_common = True
    for call in calls.split():
        name = call.rstrip("!")
        method = f"{name}_weights" if name in ("update", "reload") else f"{name}_weight_update"
        update.follow(method, {rank: "no room" * (rank < call.count("!")) for rank in (0, 1)})
    assert update.bars_forwards == bars_forwards


def test_update_that_upstream_refuses_spoils_nothing():
    update = WeightUpdate()
    update.follow("update_weights", dict.fromkeys((0, 1), "Weight transfer not configured."))
    assert update.failure is None


def test_board_gives_the_first_cause_and_forgets_what_is_mended():
    store = FakeStore()
    writer, reader = Board(store), Board(store)

    def after(*entry):
        writer.post(Entry(*entry))
        reader.refresh()
        return reader.trouble and reader.trouble.summary

    assert after(board.RAISED, 1, "load", "raised") is None
    assert reader.first_failure_of("load").rank == 1
    assert after(board.HALTED, 1, "", "halted") == "halted"
    assert after(board.STUCK, 0, "", "stuck") == "stuck"
    assert [after(board.FREED, rank) for rank in (0, 1)] == ["halted", None]
    after(board.RETRIED, 1, "load")
    assert reader.first_failure_of("load") is None
    assert after(board.FATAL, 0, "", "a consequence", LOST) == "a consequence"
    assert after(board.FATAL, 1, "", "the cause", "no room") == "the cause"


def test_what_a_rank_raises_after_it_has_lost_a_peer_is_no_first_cause():
    log = Board(FakeStore())
    lost = Entry(board.FATAL, 0, "step", "worker 0 has raised", "Connection reset by peer")
    log.take(lost)
    log.take(lost._replace(cause="shape mismatch"))
    assert log.trouble == lost
    log.take(death := Entry(board.FATAL, 0, "", "worker 1 of rank 0 has died"))
    assert log.trouble == death


def test_call_that_upstream_has_answered_is_not_refused_as_well():
    answers = []
    rank = object.__new__(EngineRank)
    rank.engine = SimpleNamespace(output_queue=SimpleNamespace(put_nowait=answers.append))
    call = SimpleNamespace(
        type="UTILITY", answered=False, upstream=answers.append, request="the answer"
    )
    rank.run(call)
    rank.refuse(call, "the store is gone")
    assert answers == ["the answer"]


def test_abort_reaches_upstream_again_behind_the_request_that_it_has_passed():
    runs, rank = [], object.__new__(EngineRank)
    abort = SimpleNamespace(type="ABORT", answered=False, upstream=runs.append, request=["r1"])
    rank.run(abort)
    rank.run(abort)
    assert runs == [["r1"]] * 2
