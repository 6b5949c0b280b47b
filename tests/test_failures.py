"""A failure on one rank: with a real trainer, and in the rules by which the ranks judge it."""

import json

import pytest
from torch.distributed import TCPStore

from rankstep.engines.vllm import failure_log as kinds
from rankstep.engines.vllm.failure_log import Entry, FailureLog
from rankstep.engines.vllm.store import Store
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


@pytest.mark.engine
def test_torn_weights_give_no_token_and_a_reload_after_a_failed_one_repairs_them(tmp_path):
    words = "torn-weights", "weights-cut", "--worker", "real", "--json", "--out", tmp_path
    process = rankstep("stress", *words, release="0.30.0")
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(result["tokens_checked"] for result in json.loads(process.stdout)["results"])


def test_log_gives_the_first_cause_and_forgets_what_is_mended():
    store = Store(FakeStore(), "")
    writer, reader = FailureLog(store, 2), FailureLog(store, 2)

    def after(*entry):
        writer.post(Entry(*entry))
        reader.refresh()
        return reader.trouble and reader.trouble.summary

    assert after(kinds.RAISED, 1, "raised", "", "load") is None
    assert list(reader.raised) == [(1, "load")]
    assert after(kinds.HALTED, 1, "halted") == "halted"
    assert after(kinds.STUCK, 0, "stuck") == "stuck"
    assert [after(kinds.FREED, rank) for rank in (0, 1)] == ["halted", None]
    after(kinds.RETRIED, 1, "", "", "load")
    assert not reader.raised
    assert after(kinds.FATAL, 0, "a consequence", LOST) == "a consequence"
    assert after(kinds.FATAL, 1, "the cause", "no room") == "the cause"


def test_what_a_rank_raises_after_it_has_lost_a_peer_is_no_first_cause():
    log = FailureLog(None, 1)
    lost = Entry(kinds.FATAL, 0, "worker 0 has raised", "Connection reset by peer")
    log.post(lost)
    log.post(lost._replace(cause="shape mismatch"))
    assert log.trouble == lost
    log.post(death := Entry(kinds.FATAL, 0, "worker 1 of rank 0 has died"))
    assert log.trouble == death


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_rank_that_stalls_or_dies_while_it_reports_hides_no_other_report(kind, tmp_path):
    host = TCPStore("127.0.0.1", 0, is_master=True)
    store = Store.connect(("127.0.0.1", host.port) if kind == "tcp" else (f"{tmp_path}/s",), "")
    writer, reader = FailureLog(store, 2), FailureLog(store, 2)
    reader.refresh()
    stalled = store.add("failures", 1)
    writer.post(consequence := Entry(kinds.FATAL, 0, "a consequence", LOST))
    reader.refresh()
    assert reader.trouble == consequence
    store.put(f"failures/{stalled}", stalled, *(cause := Entry(kinds.FATAL, 1, "the cause", "x")))
    reader.refresh()
    assert reader.trouble == cause


def test_reading_the_log_does_not_make_its_file_grow(tmp_path):
    log = FailureLog(Store.connect((str(file := tmp_path / "store"),), ""), 1)
    log.post(Entry(kinds.STUCK, 0, "stuck"))
    size = file.stat().st_size
    log.refresh()
    assert (log.trouble.summary, file.stat().st_size) == ("stuck", size)


def test_log_has_a_bounded_number_of_keys_and_a_late_reader_gets_its_end():
    fake = FakeStore()
    writer, reader = (FailureLog(Store(fake, ""), 1) for _ in range(2))
    for number in range(1000):
        writer.post(Entry(kinds.STUCK, 0, str(number)))
    reader.refresh()
    assert (len(fake.values), reader.trouble.summary) == (33, "999")
