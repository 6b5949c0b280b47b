"""`rankstep diagnose` inside the workers: on real hangs, and on records made for the purpose."""

import json
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankstep.diagnosis.record import Life, Record
from rankstep.diagnosis.standstill import last_calls
from rankstep.diagnosis.verdict import judge_group
from rankstep.recorder import activity, read_record
from rankstep.recorder.activity import Frame, classify, site_of
from rankstep.recorder.collectives import RING, CollectiveLog, GroupLog
from support import CHECKOUT, MAIN, NEWEST, in_process, python_with, rankstep, run
from test_damaged_records import MISSING, VALUES, damaged, diagnose, paths_in
from test_diagnose import FAST_BEAT
from test_supervisors import STORED

pytestmark = pytest.mark.usefixtures("no_second_beat")
RECORDS = [read_record(path) for path in sorted(STORED.iterdir())]
ENGINE = Record.parse(next(record for record in RECORDS if "worker" not in record))
REDUCE, GATHER = "all_reduce|float32|a.py:1 in f", "all_gather|float32|b.py:2 in g"


@pytest.mark.engine
@pytest.mark.parametrize(
    ("release", "words", "beat"),
    [
        (NEWEST, "--tp 2 named-skip named-size named-kill named-raise named-same-place", FAST_BEAT),
        (MAIN, "--stock named-stuck named-update named-half-sent", FAST_BEAT),
        # What is only slow must be judged by the real thresholds.
        (NEWEST, "--tp 2 named-start", {}),
        pytest.param(
            NEWEST, "--cycles 4 awkward-load named-kv-lease", {}, marks=pytest.mark.nightly
        ),
    ],
)
def test_real_hang_is_named_and_slowness_is_not(release, words, beat, tmp_path):
    flags = "--worker", "real", "--record", "--out", tmp_path
    process = rankstep("stress", *words.split(), *flags, release=release, **beat)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.engine
def test_compiled_code_and_bad_arguments_pass_the_hooks_by(tmp_path):
    process = run(python_with(MAIN), CHECKOUT / "tests/programs/record_torch.py", tmp_path)
    assert process.returncode == 0, process.stderr
    once = [1, 1, "all_reduce of 6 float32", "layer"]
    stages = json.loads(process.stdout.splitlines()[-1])
    assert [stages[name] for name in ("eager", "compiled", "refused")] == [once] * 3


def test_stored_records_name_the_first_divergence():
    process = in_process("diagnose", STORED, "--json")
    [group] = json.loads(process.stdout)["groups"]
    assert (process.returncode, group["state"], group["culprits"]) == (1, "deadlocked", [[1, 1]])
    sides = group["divergence"]["sides"]
    assert [side["workers"] for side in sides] == [[[0, 0], [0, 1], [1, 0]], [[1, 1]]]
    assert (sides[0]["call"]["op"], sides[1]["call"]) == ("all_gatherv", None)
    assert "in _reduce_once_more" in group["stacks"]["1, worker 1"]


@given(st.sampled_from(range(len(RECORDS))), VALUES | st.just(MISSING), st.data())
def test_any_value_in_any_field_ends_in_a_verdict(index, value, data):
    paths = [path for path in paths_in(RECORDS[index]) if path[0] != "stall"]
    ended = [record | {"ended": "shut down", "stall": None} for record in RECORDS]
    assert diagnose(damaged(ended, index, data.draw(st.sampled_from(paths)), value))[0] in (0, 1, 3)


def log(name, *calls, members="0-3", done=False):
    """Each call is a kind and a size. The last is still open, unless it is `done`."""
    ring = " ".join(f"{[REDUCE, GATHER].index(kind)}:{size}" for kind, size in calls)
    counts = {"entered": len(calls), "left": len(calls) - (not done), "size": 4, "own": 0}
    return {"name": name, "members": members, "kinds": [REDUCE, GATHER], "ring": ring, **counts}


def worker(rank, *logs, place="forward", doing="", still=30, raised=False, life=Life.LIVE):
    inside = next((n for n, each in enumerate(logs) if each["left"] < each["entered"]), None)
    facts = {"groups": list(logs), "inside": inside}
    view = replace(ENGINE.now, place=place, still=still, facts=facts, doing=doing, site="c.py:3")
    error = {"what": "raised", "step": 0, "beat": view.beat - still, "type": "E", "site": "d.py:4"}
    return replace(ENGINE, rank=rank, worker=0, now=view, events=[error] * raised, life=life)


def judge(*workers, **facts):
    view = replace(ENGINE.now, place="forward", steps=0, still=30, doing="", facts=facts)
    engines = [replace(ENGINE, rank=w.rank, now=view, pid=1, life=Life.LIVE) for w in workers]
    size = {"size": len(workers), "stall": None}
    return judge_group([replace(record, **size) for record in (*engines, *workers)]).finding


ONE, TWO = [(REDUCE, 8)], [(REDUCE, 8), (GATHER, 8)]
WAITING = [worker(rank, log("ep", *TWO)) for rank in range(3)]
BEHIND = log("ep", *ONE, done=True)
LAUNCHED = [worker(n, log("ep", *TWO, done=True), doing=activity.FOR_DEVICE) for n in range(3)]


@pytest.mark.parametrize(
    ("last", "state", "words"),
    [
        (worker(3, log("ep", *TWO)), "stalled", "ranks 0-3 wait in collective 2 (all_gather of 8"),
        (worker(3, log("ep", *TWO), still=20), "slow", "wait in collective 2"),
        (worker(3, log("ep", *ONE, *ONE)), "deadlocked", "rank 3 entered all_reduce of 8"),
        (worker(3, log("ep", (REDUCE, 9), (GATHER, 8))), "deadlocked", "collective 1 of the group"),
        (worker(3, BEHIND, log("tp", *ONE, members="2-3")), "deadlocked", "culprit is rank 3"),
        (worker(3, BEHIND), "stalled", "rank 3 never came (stands still at c.py:3"),
        (worker(3, BEHIND, place="idle"), "stalled", "rank 3 never came (is idle)"),
        (worker(3, BEHIND, place="idle", raised=True), "deadlocked", "rank 3 raised E at d.py:4"),
        (worker(3, BEHIND, place="rpc"), "slow", "rank 3 stands still"),
        (worker(3, BEHIND, place="starting"), "slow", "(start-up)"),
        (worker(3, BEHIND, doing=activity.COMPILES), "slow", "rank 3 compiles"),
        (worker(3, BEHIND, doing=activity.COMPUTES), "slow", "rank 3 computes"),
        (worker(3, BEHIND, doing=activity.SPINS), "stalled", "rank 3 never came (spins"),
        (worker(3, BEHIND, still=0), "slow", "ranks 0-2 wait"),
        (worker(3, BEHIND, still=0, life=Life.SILENT), "slow", "rank 3 is not writing"),
        (worker(3, BEHIND, still=0, life=Life.DEAD), "dead", "rank 3 has died"),
    ],
)
def test_three_ranks_wait_for_a_fourth(last, state, words):
    finding = judge(*WAITING, last)
    assert (finding.state.value, finding.is_proof) == (state, state in ("deadlocked", "dead"))
    assert words in finding.summary


def test_job_that_a_workers_exception_has_ended_is_dead_and_names_it():
    facts = {"trouble": "worker 0 of rank 1 has raised in execute_model"}
    view = replace(ENGINE.now, place="forward", still=1, facts=facts)
    ended = {"life": Life.ENDED, "ended": "the group's failure"}
    engines = [replace(ENGINE, rank=rank, now=view, **ended) for rank in range(2)]
    workers = [worker(rank, still=1, raised=rank == 1, life=Life.DEAD) for rank in range(2)]
    finding = judge_group([replace(each, stall=None) for each in (*engines, *workers)]).finding
    assert finding.state.value == "dead"
    assert "rank 1 raised E at d.py:4" in finding.raised
    assert finding.raised in finding.summary


@pytest.mark.parametrize(
    ("errors", "cause"),
    [
        # Each is a call, and the beats before the standstill began.
        ([("echo", 0), ("load", 0)], 1),
        ([("load", 15), ("load", 0)], 1),
        ([("echo", 15), ("note", 8)], 1),
        ([("execute_model", 0), ("sample_tokens", -1)], 0),
    ],
)
def test_verdict_leads_with_the_exception_that_caused_the_hang(errors, cause):
    failed = worker(3, BEHIND, place="idle", raised=True)
    [event] = failed.events
    events = [
        event | {"call": call, "beat": failed.now.beat - 30 - before, "type": f"E{number}"}
        for number, (call, before) in enumerate(errors)
    ]
    waiting = [replace(each, now=replace(each.now, detail="load")) for each in WAITING]
    finding = judge(*waiting, replace(failed, events=events, beat=failed.now.beat))
    assert finding.summary.startswith(f"rank 3 raised E{cause}")


def test_the_end_of_a_long_piece_of_work_is_no_stall():
    resting = worker(3, BEHIND)
    has_compiled = replace(resting, now=replace(resting.now, beat=50, worked=49))
    has_loaded = worker(3, log("ep", *TWO, done=True), place="idle", still=0)
    assert [judge(*WAITING, w).state.value for w in (has_compiled, has_loaded)] == ["slow"] * 2


def test_a_majority_makes_the_rank_that_is_ahead_the_culprit():
    others = [worker(n, BEHIND, log("cpu", *ONE)) for n in range(3)]
    assert judge(*others, worker(3, log("ep", *TWO))).culprits == [[3, 0]]
    pair = worker(0, log("a", *ONE, members="0-1")), worker(1, log("b", *ONE, members="0-1"))
    assert (judge(*pair).state.value, judge(*pair).culprits) == ("deadlocked", [])


def test_hosts_that_have_left_their_collectives_prove_only_a_mismatch():
    behind = judge(*LAUNCHED, worker(3, BEHIND, doing=activity.FOR_DEVICE))
    assert (behind.state.value, behind.culprits) == ("stalled", [[3, 0]])
    other = worker(3, log("ep", (REDUCE, 8), (GATHER, 9), done=True), doing=activity.COMPUTES)
    assert judge(*LAUNCHED, other).is_proof


def test_a_separate_server_may_be_sent_its_failed_call_again():
    failed = worker(3, BEHIND, place="idle", raised=True)
    assert judge(*WAITING, failed, separate_servers=True).state.value == "stalled"


def test_rankstep_s_own_wait_is_named():
    def state(seconds, peer_place):
        facts = {"awaits": "rank 1 to resume", "awaits_seconds": seconds}
        waits = replace(ENGINE.now, place="idle", still=0, barren=30, facts=facts, site="")
        peer = replace(waits, place=peer_place, still=30, facts={})
        ranks = [
            replace(ENGINE, rank=n, now=v, life=Life.LIVE) for n, v in enumerate((waits, peer))
        ]
        finding = judge_group(ranks).finding
        assert finding.summary == "rank 0 waits in rankstep, for rank 1 to resume"
        return finding.state.value

    assert [state(5, "idle"), state(13, "idle"), state(13, "rpc")] == ["slow", "stalled", "slow"]


@pytest.mark.parametrize(
    ("frames", "doing"),
    [
        ("torch/distributed/distributed_c10d.py:barrier a.py:f", activity.IN_COLLECTIVE),
        ("a.py:ncclCommInitRank a.py:f", activity.IN_RENDEZVOUS),
        ("subprocess.py:wait triton/compiler/compiler.py:compile a.py:f", activity.COMPILES),
        ("a.py:f torch/_inductor/output_code.py:run torch/_dynamo/eval_frame.py:_fn", ""),
        ("a.py:f vllm/model_executor/model_loader/b.py:g", activity.LOADS),
        (
            "torch/distributed/distributed_c10d.py:barrier /model_loader/a.py:f",
            activity.IN_COLLECTIVE,
        ),
    ],
)
def test_stack_says_what_a_thread_does(frames, doing):
    stack = [Frame(f"/{file}", 1, name) for file, name in (f.split(":") for f in frames.split())]
    assert classify(stack) == doing
    assert "torch/" not in site_of(stack)


def test_replay_of_a_graph_counts_what_was_captured():
    class Graph:
        capture_begin = capture_end = replay = lambda self: None

    torch, graph = Mock(), Graph()
    torch.cuda.CUDAGraph, torch.compiler.is_dynamo_compiling = Graph, lambda: False
    collectives = CollectiveLog(SimpleNamespace(moves=0), torch, str)
    collectives.hook_torch()
    group = collectives.groups["g"] = GroupLog("g", (0, 1), 2, 0)
    reduce = collectives.logged(lambda size: size, "all_reduce", lambda a, _: (group, a[0], "int"))
    graph.capture_begin()
    assert [reduce(size) for size in (1, 2)] == [1, 2]
    graph.capture_end()
    reduce(3)
    for _ in range(RING):
        graph.replay()
    reduce(4)
    [stored] = collectives.as_facts(0, stalled=True)["groups"]
    last = 2 * RING + 2
    assert (stored["entered"], stored["left"], len(last_calls(stored))) == (last, last, RING)
    assert [last_calls(stored)[last - back].size for back in range(4)] == [4, 2, 1, 2]
