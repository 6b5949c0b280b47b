"""Runs Spin on a model in ci/model."""

import re
import shutil
import subprocess

from support import CHECKOUT, ENVIRONMENTS


class Model:
    """A compiled search. Each of `switches` is a small number that `find_fault` is given."""

    def __init__(self, folder, name, constants, switches):
        self._folder = folder
        lines = [f"#define {constant} {value}" for constant, value in constants.items()]
        lines += [f"hidden byte {', '.join(switches)}", f'#include "{name}"']
        shutil.copy(CHECKOUT / "ci" / "model" / name, folder)
        (folder / "case.pml").write_text("\n".join(lines))
        spin = shutil.which("spin") or ENVIRONMENTS / "debian" / "usr" / "bin" / "spin"
        subprocess.run([spin, "-a", "case.pml"], cwd=folder, check=True)
        # Compiling takes longer than most searches, so a switch is read when a search starts.
        starts = re.compile(rf"\b({'|'.join(switches)}) = 0;")
        code, count = starts.subn(r'\1 = atoi(getenv("\1"));', (folder / "pan.c").read_text())
        assert count == len(switches)
        (folder / "pan.c").write_text(code)
        options = ["-w", "-DSAFETY", "-DNOREDUCE", "-DNOCOMP"]
        subprocess.run(["cc", *options, "-o", "pan", "pan.c"], cwd=folder, check=True)

    def find_fault(self, **settings):
        """Spin's words for the first fault, or None after a complete search."""
        variables = {name: str(int(value)) for name, value in settings.items()}
        search = ["./pan", "-n", "-w20", "-m20000"]
        report = subprocess.check_output(search, cwd=self._folder, env=variables, text=True)
        print(re.search(r"\S+ states, stored", report)[0])
        if fault := re.search(r"pan:1: ((invalid end state|assertion violated).*)", report):
            return fault[1]
        assert "errors: 0" in report
        assert "Search not completed" not in report
        assert "max search depth too small" not in report
        return None
