"""An engine is its own folders and one entry of the registry."""

import json
import re
import shutil
import sys

import pytest

from rankstep.registry import ENGINES, PACKAGES
from support import CHECKOUT, run

SOURCE = CHECKOUT / "overlay" / "rankstep"
LOAD = """
import sys, types, rankstep.activation
from rankstep.registry import PACKAGES
package = sys.modules[PACKAGES["{engine}"]] = types.ModuleType(PACKAGES["{engine}"])
package.__path__ = ["nowhere"]
rankstep.activation.activate(package)
print(*{{name.split(".")[2] for name in sys.modules if name.startswith("rankstep.engines.")}})
"""
TOY = {
    "hazards": """
from rankstep.hazards import Era, Hazard
HAZARDS = (Hazard("stalls", "it stalls", "it waits", "all", Era(), ("hurry",)),)
NOT_COVERED = ()
""",
    "engine": """
from rankstep.patching.engine import Engine
from rankstep.patching.fix import Assessment, Fix, Need, Wrap
from rankstep.patching.ledger import Ledger
wrap = Wrap("Loop", "step", lambda step: lambda self: "cured")
fix = Fix("hurry", "it hurries", "toy.loop", (wrap,), (), lambda _: Assessment(Need.NEEDED, ""))
ENGINE = Engine("Toy", (fix,), Ledger(), lambda module: None)
""",
    "exposure": """
from rankstep.engines.toy import engine, hazards
from rankstep.exposure import HOOK, Examination, assess_hazard
from rankstep.patching.plan import make_plan
from rankstep.patching.shapes import Source
def examine(settings):
    plan = make_plan(engine.ENGINE.fixes, Source.installed("toy"), settings)
    return Examination("all", HOOK, plan, [assess_hazard(h, None, plan) for h in hazards.HAZARDS])
""",
}


@pytest.mark.parametrize(
    ("engine", "skip"), [("vllm", ""), ("vllm", "rpc-order"), ("trtllm", "full-timing")]
)
def test_a_job_loads_its_own_engine_alone(engine, skip):
    process = run(sys.executable, "-c", LOAD.format(engine=engine), RANKSTEP_SKIP=skip)
    assert process.stdout.split() == [engine], process.stderr


def test_variables_may_name_the_fixes_of_another_engine():
    variables = {"RANKSTEP_SKIP": "warm-cache", "RANKSTEP_ENABLE": "watchdog-abort"}
    process = run(sys.executable, "-c", LOAD.format(engine="vllm"), **variables)
    assert process.returncode == 0
    assert "vLLM (no version)" in process.stderr
    assert "nothing is patched" not in process.stderr


def test_a_new_engine_needs_its_folder_and_one_line(tmp_path):
    package = shutil.copytree(SOURCE, tmp_path / "rankstep")
    registry = package / "registry.py"
    registry.write_text(registry.read_text().replace("\n}\n", '\n"toy": ("toy.loop",),\n}\n'))
    files = {package / "engines" / "toy" / f"{name}.py": text for name, text in TOY.items()}
    files[tmp_path / "toy" / "__init__.py"] = ""
    files[tmp_path / "toy" / "loop.py"] = "class Loop:\n def step(self): return 'stalled'"
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    job = run(
        sys.executable, "-c", "import toy.loop; print(toy.loop.Loop().step())", PYTHONPATH=tmp_path
    )
    assert job.stdout == "cured\n", job.stderr
    doctor = run(sys.executable, "-m", "rankstep", "doctor", "--json", PYTHONPATH=tmp_path)
    assert doctor.returncode == 0, doctor.stderr
    last = json.loads(doctor.stdout)["hazards"][-1]
    assert (last["id"], last["status"]) == ("stalls", "cured")


@pytest.mark.parametrize(
    "files",
    ["patching/*.py", "recorder/*.py", "diagnosis/*.py", "patchset/*.py", "stress/runner.py"],
)
def test_shared_code_names_no_engine(files):
    names = re.compile("|".join([*ENGINES, *PACKAGES.values(), "tensorrt"]), re.IGNORECASE)
    paths = list(SOURCE.glob(files))
    assert paths
    assert [path.name for path in paths if names.search(path.read_text())] == []
