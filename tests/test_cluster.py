"""`rankstep stress` on real vLLM engines: the short form of docs/evidence.md."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from rankstep.stress.cpu.environment import prepare
from rankstep.stress.history import read_events
from rankstep.stress.options import Options
from support import CHECKOUT, MAIN, NEWEST, OLDEST, python_with, rankstep

pytestmark = pytest.mark.cluster
ALL_FIXES = ["announce", "keep-token", "no-first-req"]


def stress(out, *arguments, status, **keywords):
    process = rankstep("stress", "--json", "--out", out, *arguments, **keywords)
    assert process.returncode == status, process.stderr
    summary = json.loads(process.stdout)
    assert summary == json.loads((out / "run.json").read_text())
    return {(result["arm"], result["scenario"]): result for result in summary["results"]}


def processes_in(history):
    return next(read_events(history / "history.jsonl"))["processes"]


def packets_without_route():
    lines = Path("/proc/net/snmp").read_text().splitlines()
    return int(dict(zip(*(line.split() for line in lines[:2]), strict=True))["OutNoRoutes"])


@pytest.mark.parametrize("release", [OLDEST, MAIN])
def test_stock_fails_and_the_overlay_holds(release, tmp_path):
    results = stress(tmp_path, "--compare", release=release, status=0)
    for scenario in ("pause-rpc", "back-to-back"):
        stock = results["stock", scenario]
        assert (stock["verdict"], stock["fixes"]) == ("hang", [])
        assert any(stock["races"].values())
        assert {finding.split(" ", 2)[2] for finding in stock["findings"][:2]} == {
            "waits in a dummy batch",
            "waits in the weight update (collective_rpc)",
        }
        assert "in execute_dummy_batch" in (tmp_path / f"stock/{scenario}/stacks.txt").read_text()
    assert "a token before it was lost" in results["stock", "kept-request-stalls"]["findings"][-1]
    for scenario in ("pause-rpc", "back-to-back", "kept-request-stalls", "hammer"):
        overlay = results["overlay", scenario]
        assert (overlay["verdict"], overlay["fixes"]) == ("holds", ALL_FIXES)
        assert overlay["tokens_checked"] > 0
    events = read_events(tmp_path / "overlay/hammer/history.jsonl")
    pauses = {(event["mode"], event["clear_cache"]) for event in events if "mode" in event}
    assert len(pauses) == 6


@pytest.mark.parametrize(
    ("release", "dp", "scheduling"),
    [
        (OLDEST, 3, "--no-async-scheduling"),
        (MAIN, 3, "--async-scheduling"),
        (MAIN, 2, "--no-async-scheduling"),
    ],
)
def test_overlay_holds_in_other_layouts(release, dp, scheduling, tmp_path):
    arguments = ("--dp", dp, scheduling, "--duration", "6s", "--seed", 5)
    results = stress(tmp_path, *arguments, release=release, status=0)
    assert {result["verdict"] for result in results.values()} == {"holds"}
    assert len(processes_in(tmp_path / "overlay/hammer")) == 2 + 2 * dp


def test_overlay_reaches_every_spawned_process(tmp_path):
    arguments = ("pause-rpc", "back-to-back", "--start-method", "spawn")
    stress(tmp_path, *arguments, status=0, RANKSTEP="strict")
    log = (tmp_path / "overlay/vllm.log").read_text()
    processes = processes_in(tmp_path / "overlay/pause-rpc")
    assert {p["role"] for p in processes} == {"front end", "coordinator", "engine", "worker"}
    for process in processes:
        assert process["hooked"]
        # The front end is forked after the import, so its parent wrote its line.
        assert log.count(f"rankstep[{process['pid']}]") == (process["role"] != "front end")
        assert "announce" in process["fixes"] or process["role"] in ("coordinator", "worker")


def test_rank_without_rankstep_is_named_and_still_serves(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANKSTEP_STRESS_DEVICES') == '1':\n"
        "    os.environ['RANKSTEP'] = 'off'\n"
    )
    out = tmp_path / "out"
    arguments = ("kept-request-stalls", "--no-async-scheduling", "--start-method", "spawn")
    stress(out, *arguments, release=OLDEST, status=0, PYTHONPATH=tmp_path)
    processes = processes_in(out / "overlay/kept-request-stalls")
    engines = {p["rank"]: "announce" in p["fixes"] for p in processes if p["role"] == "engine"}
    assert engines == {0: True, 1: False}
    log = (out / "overlay/vllm.log").read_text()
    assert "no-first-req left out (announce is not active on rank 1)" in log


def test_ignoring_start_while_paused_is_caught(tmp_path):
    results = stress(tmp_path, "pause-rpc", "--control", "ignore-start", status=1)
    result = results["ignore-start", "pause-rpc"]
    assert result["verdict"] == "hang"
    assert any("is idle, waiting for a message" in finding for finding in result["findings"])


def test_announcing_only_on_add_is_caught(tmp_path):
    results = stress(tmp_path, "pause-rpc", "back-to-back", "--control", "wake-on-add", status=1)
    assert [result["verdict"] for result in results.values()] == ["holds", "hang"]


def test_newest_release_runs_unpatched(tmp_path):
    results = stress(tmp_path, "--cycles", 3, release=NEWEST, status=0)
    assert [(r["verdict"], r["fixes"]) for r in results.values()] == [("holds", [])] * 4


def test_plain_program_drains_as_on_stock_and_sends_nothing_outside(tmp_path):
    program = CHECKOUT / "tests" / "programs" / "drain.py"
    variables = prepare(tmp_path, "overlay", Options((), ())) | {"PYTHONPATH": str(tmp_path)}
    unroutable = packets_without_route()
    with subprocess.Popen(
        [python_with(MAIN), program],
        cwd=tmp_path,
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, output
    [report] = [line for line in output.splitlines() if line.startswith("{")]
    expected = {"steps_while_paused": 0, "drained_early": False, "filter_holds_client": False}
    assert json.loads(report) == expected
    # In the loopback-only namespace of scripts/test, any try at another host counts here.
    assert packets_without_route() == unroutable
