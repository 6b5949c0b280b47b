"""The launchers under a real Slurm and a real Ray, and a run over two hosts, with CPU workers."""

import itertools
import json
import shlex

import pytest

from rankstep.recorder import read_record
from rankstep.stress.vllm.cpu.environment import write_model
from support import CHECKOUT, ENVIRONMENTS, MAIN, python_with, run

PROGRAMS, SCRIPTS = CHECKOUT / "tests" / "programs", CHECKOUT / "scripts"
SHORT = ("hammer", "--cycles", 10, "--update-mb", 1, "--out", "run")


def summary_of(process, folder):
    logs = "".join(log.read_text() for log in folder.glob("rankstep-*.log"))
    assert process.returncode == 0, process.stderr + logs
    summary = json.loads((folder / "run/run.json").read_text())
    assert [(r["arm"], r["verdict"]) for r in summary["results"]] == [("overlay", "holds")]
    return summary


def assert_both_ranks_ran_the_overlay(folder):
    records = [read_record(path) for path in (folder / "run/overlay/records").glob("*.rank")]
    assert sorted(record["rank"] for record in records) == [0, 1]
    # Two RPCs come before the updates. A killed rank's record lacks the last half second.
    assert all("take-turns" in r["fixes"] and r["now"]["facts"]["rpcs"] > 2 for r in records)


@pytest.mark.engine
@pytest.mark.nightly
@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
def test_slurm(engine, tmp_path):
    words = SHORT if engine == "vllm" else ("parallel-one-hits", "--out", "run")
    launcher = python_with(MAIN), SCRIPTS / "on_slurm.py", "cpu", "--engine", engine, *words
    in_slurm = PROGRAMS / "in_slurm.sh", ENVIRONMENTS / "debian"
    process = run("unshare", "--net", *in_slurm, *launcher, cwd=tmp_path)
    summary_of(process, tmp_path)
    assert "Submitted batch job" in process.stdout
    if engine == "vllm":
        assert_both_ranks_ran_the_overlay(tmp_path)
        assert "launch task StepId=1.0" in (tmp_path / "slurmd.log").read_text()


@pytest.mark.engine
def test_ray(tmp_path):
    launcher = python_with(MAIN), SCRIPTS / "on_ray.py", "cpu", *SHORT
    process = run(python_with(MAIN), PROGRAMS / "in_ray.py", *launcher, cwd=tmp_path)
    assert "cpu over gloo" in summary_of(process, tmp_path)["evidence"]
    assert_both_ranks_ran_the_overlay(tmp_path)
    assert "Actor" in (tmp_path / "run/overlay/vllm.log").read_text()


@pytest.mark.engine
@pytest.mark.nightly
def test_hazards_are_forced_on_a_model_over_two_hosts(tmp_path):
    write_model(tmp_path / "a model", 2, real=True)
    stress = python_with(MAIN), "-m", "rankstep", "stress", "pause-rpc", "--compare"
    words = "--model", "a model", "--worker", "real", "--cycles", 1, "--update-mb", 4
    two_hosts = PROGRAMS / "on_two_hosts.sh", ENVIRONMENTS / "debian"
    process = run("unshare", "--net", *two_hosts, *stress, *words, "--out", "run", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "run/run.json").read_text())["results"]
    assert [r["verdict"] for r in results] == ["hang", "holds"]
    assert results[0]["diagnosed"] == "pause-rpc"
    assert results[1]["tokens_checked"] > 0
    [wire] = json.loads((tmp_path / "wire.json").read_text())
    assert wire["stats64"]["rx"]["bytes"] > 4 * 2**20
    assert set((tmp_path / "left-behind").read_text().split()) <= {"bash", "sshd", "sh", "cat"}


def dry_run(script, *arguments, **variables):
    process = run(python_with(MAIN), SCRIPTS / script, *arguments, "--dry-run", **variables)
    assert process.returncode == 0, process.stderr
    return [shlex.split(line) for line in process.stdout.splitlines()]


def test_presets_and_a_model_name_stay_what_they_are():
    model = "org/a b; $(false)"
    submit, stress = dry_run("on_slurm.py", "h20", "--model", model, "--nodes", 2, "--image", "x")
    assert {"--nodes=2", "--gpus-per-node=8"} <= set(submit)
    assert model in shlex.split(submit[-1])
    assert stress[stress.index("--dp") + 1] == "16"
    assert f"--model={model}" in stress
    assert len([word for word in stress if "--container-image=x" in word]) == 2
    _, stress = dry_run("on_slurm.py", "GB300", "--engine", "trtllm", "--model", model)
    assert stress[stress.index("--tp") + 1] == "4"
    assert stress[-2].endswith("--ntasks-per-node=4 --mpi=pmix trtllm-llmapi-launch")
    [stress] = dry_run("on_ray.py", "gb300", "--engine", "trtllm", "--model", model)
    assert stress[-1] == "orchestrator_type=ray"


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        (("--dp", 4), {"--dp": "4"}),
        (("--tp", 2), {"--dp": "8", "--tp": "2"}),
        (("--tp=2", "--pp", 2), {"--dp": "4", "--tp": "2", "--pp": "2"}),
        (("--engine", "trtllm", "--tp", 4), {"--tp": "4"}),
    ],
)
def test_presets_take_the_users_sizes(words, sizes):
    [stress] = dry_run("on_ray.py", "h20", "--model", "m", "--nodes", 2, *words)
    pairs = itertools.pairwise(stress)
    assert [pair for pair in pairs if pair[0] in ("--dp", "--tp", "--pp")] == list(sizes.items())
    if "--dp" in sizes:
        assert f"--data-parallel-size-local={int(sizes['--dp']) // 2}" in stress


def test_preset_refuses_more_gpus_than_a_node_has():
    words = "gb300", "--model", "m", "--dp", 4, "--tp", 2
    process = run(python_with(MAIN), SCRIPTS / "on_slurm.py", *words, "--dry-run")
    assert process.returncode == 2
    assert "take 8 GPUs a node; gb300 has 4" in process.stderr
