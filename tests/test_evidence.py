"""ci/evidence.py: what its hashes follow, what it stores, and what the pages then say."""

import asyncio
import json
import re
import shutil
import sys

import pytest

import evidence
import results
import runs
import tables
from support import CHECKOUT

HASHES = dict.fromkeys(("vllm", "trtllm", "flashinfer", "diagnosis", "patches"), "new")


def result(code="new", failures=(), **more):
    verdicts = {"overlay": {"hammer": "holds"}}
    facts = {"code": {"vllm": code}, "commit": "abc1234", "machine": "a machine"}
    return facts | {"failures": list(failures), "verdicts": verdicts, **more}


def test_hash_follows_the_code_of_its_own_engine_and_nothing_else(tmp_path):
    package = shutil.copytree(
        CHECKOUT / "overlay/rankstep",
        tmp_path / "overlay/rankstep",
        ignore=shutil.ignore_patterns("stress", "__pycache__"),
    )

    def add(file, text):
        with (package / file).open("a") as stream:
            stream.write(text)

    before = results.current_hashes(tmp_path)
    add("engines/vllm/engine.py", '# A comment.\n"""A docstring."""\n')
    add("engines/vllm/engine.py", "if TYPE_CHECKING:\n    import asyncio\n")
    add("cli/main.py", "changed = 1\n")
    add("engines/trtllm/engine.py", "changed = 1\n")
    add("engines/vllm/diagnose.py", "changed = 1\n")
    after = results.current_hashes(tmp_path)
    assert [part for part in before if before[part] != after[part]] == ["trtllm", "diagnosis"]
    hashed = results.modules_in_engine("vllm", package.parent)
    assert {"rankstep.boot", "rankstep.recorder"} <= set(hashed)


def test_runs_are_chosen_by_first_parts_and_patterns():
    every = list(runs.all_runs())
    assert len({run.name for run in every}) == len(every)
    assert {run.family for run in evidence.choose(["weights"], every)} == {"weights"}
    chosen = evidence.choose(["stock/0.24.0", "*/0.24.0"], every)
    assert chosen[0].name == "stock/0.24.0/light"
    assert {run.subject for run in chosen} == {"0.24.0"}
    with pytest.raises(ValueError, match="no run is named 'weight'"):
        evidence.choose(["weight"], every)


def test_each_result_is_stored_and_a_run_that_breaks_loses_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "FOLDER", tmp_path)
    monkeypatch.setattr(results, "FILE", tmp_path / "results.json")
    monkeypatch.setattr(results, "current_hashes", lambda: HASHES)
    results.FILE.write_text("{}")
    chosen = [
        runs.Run(f"exit/{status}", 0, [f"{sys.executable} -Ic exit({status})"], runs.read_status)
        for status in (0, 2, 1)
    ]
    runner = evidence.Runner(jobs=2)
    asyncio.run(runner.run_all(chosen))
    stored = results.stored()
    states = [evidence.state_of(stored.get(run.name), HASHES) for run in chosen]
    assert (states, runner.unfinished) == (["passed", "not run", "FAILED"], ["exit/2"])
    assert evidence.state_of(stored["exit/0"], HASHES | {"vllm": "newer"}) == "out of date"
    assert evidence.state_of(stored["exit/0"], HASHES | {"trtllm": "newer"}) == "passed"


def test_only_the_overlay_can_fail_a_stress_run(tmp_path):
    summary = json.loads((CHECKOUT / "tests/data/run-format-1/run.json").read_text())
    summary["options"]["record"] = False
    summary["results"] = [{"outcome": "", **row} for row in summary["results"]]
    (tmp_path / "stress").mkdir()

    def read(status):
        (tmp_path / "stress/run.json").write_text(json.dumps(summary | {"exit_status": status}))
        return runs.read_stress(tmp_path, status)

    assert read(0)["verdicts"]["stock"] == {"pause-rpc": "hang"}
    assert (read(0)["failures"], read(3)["failures"]) == ([], [summary["conclusion"]])
    with pytest.raises(runs.Unfinished):
        read(130)


def test_pages_tell_current_results_from_old_and_failed_ones():
    medians = {"stock": 300, "stock-interval-1": 80, "overlay": 20}
    figures = {"cycle": {arm: {"median": m, "median_forwards": 1} for arm, m in medians.items()}}
    stored = {
        "matrix/0.36.0": result(),
        "matrix/0.24.0": result("old"),
        "weights/0.30.0": result(failures=["it hangs"]),
        "bench/0.36.0/dp2-python": result("old", figures=figures),
    }
    parts = tables.Parts(stored, HASHES)
    assert re.search(r"\| 0.36 \| 1 of \d+ \| all 1 scenario runs pass", parts.runs())
    assert "| 0.24 | 1 of" in next(row for row in parts.runs().split("\n") if "Out of date" in row)
    assert "**failed** in `weights/0.30.0`" in parts.headlines()
    assert "0.24" not in parts.headlines()
    assert "| 300 | 80 | 20 | 0.25 |" in parts.speed()
    assert "Out of date" in parts.speed()
    assert parts.headlines().endswith("(out of date).\n")
