"""Runs Spin on a model in ci/model."""

import re
import shutil
import subprocess

from support import CHECKOUT, ENVIRONMENTS


def find_fault(folder, model, settings, *, optimise=False):
    """Spin's words for the first fault, or None after a complete search."""
    spin = shutil.which("spin") or ENVIRONMENTS / "spin" / "usr" / "bin" / "spin"
    shutil.copy(CHECKOUT / "ci" / "model" / model, folder)
    defines = "".join(f"#define {name} {value}\n" for name, value in settings.items())
    (folder / "case.pml").write_text(f'{defines}#include "{model}"\n')
    compile_it = ["cc", "-w", f"-O{int(optimise)}", "-DSAFETY", "-DNOREDUCE", "-DCOLLAPSE"]
    for command in ([spin, "-a", "case.pml"], [*compile_it, "-o", "pan", "pan.c"]):
        subprocess.run(command, cwd=folder, check=True)
    report = subprocess.check_output(["./pan", "-n", "-w22", "-m100000"], cwd=folder, text=True)
    print(re.search(r"\S+ states, stored", report)[0])
    if fault := re.search(r"pan:1: ((invalid end state|assertion violated).*)", report):
        return fault[1]
    assert "errors: 0" in report
    assert "Search not completed" not in report
    assert "max search depth too small" not in report
    return None
