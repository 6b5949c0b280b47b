"""Real installs with pip into empty environments, used from outside the checkout."""

import json
import shutil
import sys
import zipfile

import pytest

from support import CHECKOUT, ENVIRONMENTS, MAIN, assert_one_line_refusal, run, vllm_folder

pytestmark = pytest.mark.xdist_group("packaging")
OFFLINE = ("--no-index", "--find-links", ENVIRONMENTS / "build-wheels")
MODULES = "import sys; print(*sys.modules)"
HOOKED = "import sys; print(sum(type(f).__module__ == 'rankstep.boot' for f in sys.meta_path))"


def succeed(*command, **keywords):
    process = run(*command, **keywords)
    assert process.returncode == 0, process.stderr
    return process


def pip(python, *arguments):
    succeed(sys.executable, "-m", "pip", "--python", python, *arguments)


def new_python(folder):
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    skipped = shutil.ignore_patterns("__pycache__")
    for name in ("overlay", "patches"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=skipped)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        succeed("git", *identity, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip(sys.executable, "wheel", *OFFLINE, "--wheel-dir", folder, repository)
    [wheel] = folder.iterdir()
    return wheel


@pytest.fixture(scope="module")
def plain_install(wheel, tmp_path_factory):
    python = new_python(tmp_path_factory.mktemp("plain"))
    pip(python, "install", *OFFLINE, wheel)
    return python


def test_wheel_carries_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {
            name.partition(".dist-info/")[2]: archive.read(name) for name in archive.namelist()
        }
    assert b"License-Expression: Apache-2.0" in files["METADATA"]
    assert files["licenses/LICENSE"] == (CHECKOUT / "LICENSE").read_bytes()


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_install_hooks_every_start_and_uninstall_leaves_nothing(way, wheel, repository, tmp_path):
    python = new_python(tmp_path)
    files_before = set(tmp_path.rglob("*"))
    modules_before = set(succeed(python, "-c", MODULES).stdout.split())
    sources = {
        "wheel": [wheel],
        "git": [f"git+file://{repository}"],
        "editable": ["-e", repository],
    }
    pip(python, "install", *OFFLINE, *sources[way])

    assert len(list(tmp_path.rglob("*.dist-info"))) == 1
    assert succeed(python, "-c", HOOKED).stdout == "1\n"
    modules = set(succeed(python, "-c", MODULES).stdout.split())
    assert modules - modules_before == {"rankstep", "rankstep.boot", "rankstep.registry"}
    doctor = succeed(
        python.with_name("rankstep"),
        "doctor",
        "--json",
        PYTHONPATH=vllm_folder(MAIN).parent,
        PYTHONDONTWRITEBYTECODE="",
    )
    assert json.loads(doctor.stdout)["hazards"][0]["status"] == "cured"

    pip(python, "uninstall", "--yes", "rankstep")
    assert set(tmp_path.rglob("*")) <= files_before


@pytest.mark.parametrize("damage", ["raise RuntimeError", "def broken(:", None])
def test_damaged_install_does_not_disturb_other_programs(plain_install, damage, tmp_path):
    copy = shutil.copytree(plain_install.parent.parent, tmp_path / "env", symlinks=True)
    python = copy / "bin" / "python"
    assert succeed(python, "-c", HOOKED).stdout == "1\n"
    [boot] = copy.glob("lib/*/site-packages/rankstep/boot.py")
    if damage:
        boot.write_text(damage)
    else:
        shutil.rmtree(boot.parent)
    process = succeed(python, "-c", HOOKED, RANKSTEP="strict")
    assert (process.stdout, process.stderr) == ("0\n", "")


def test_misspelt_mode_does_not_disturb_other_programs(plain_install):
    assert succeed(plain_install, "-c", "import json", RANKSTEP="stirct").stderr == ""


def test_plain_install_without_an_engine(plain_install):
    command = plain_install.with_name("rankstep")
    doctor = succeed(command, "doctor").stdout
    assert "This Python has no vLLM" in doctor
    assert "install vllm`" in doctor
    assert "pause-rpc" in succeed(command, "stress", "--list").stdout
    assert_one_line_refusal(run(command, "stress"), "aiohttp, psutil, rich", "aiohttp psutil")


def test_stress_without_vllm(plain_install, tmp_path):
    for package in ("aiohttp", "psutil", "rich"):
        (tmp_path / package).symlink_to(vllm_folder(MAIN).parent / package)
    process = run(plain_install.with_name("rankstep"), "stress", PYTHONPATH=tmp_path)
    assert_one_line_refusal(process, "vLLM is not installed", " vllm`")


def test_doctor_sees_that_a_target_install_has_no_hook(wheel, tmp_path):
    python = new_python(tmp_path / "env")
    pip(python, "install", *OFFLINE, "--target", tmp_path / "target", wheel)
    path = f"{tmp_path / 'target'}:{vllm_folder(MAIN).parent}"
    for plugins, trigger, status in (("rankstep", "vLLM plugin", 0), ("other", None, 1)):
        command = python, "-m", "rankstep", "doctor", "--json"
        doctor = run(*command, PYTHONPATH=path, VLLM_PLUGINS=plugins)
        assert (json.loads(doctor.stdout)["trigger"], doctor.returncode) == (trigger, status)


def test_installed_wheel_applies_and_reverts_its_patches(plain_install, tmp_path):
    command = plain_install.with_name("rankstep"), "patches"
    listing = json.loads(succeed(*command, "list", "--json").stdout)
    assert all(
        str(plain_install.parent.parent) in patch["path"] for patch in listing[f"vllm/{MAIN}"]
    )
    succeed("cp", "-rs", vllm_folder(MAIN), tmp_path / "vllm")
    assert f"Applied vllm/{MAIN}" in succeed(*command, "apply", tmp_path).stdout
    assert not (tmp_path / "vllm/v1/engine/core.py").is_symlink()
    succeed(*command, "revert", tmp_path)
    assert (tmp_path / "vllm/v1/engine/core.py").is_symlink()
