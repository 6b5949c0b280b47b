"""The runs that make up the evidence, the most valuable first.

A name is `FAMILY/SUBJECT` or `FAMILY/SUBJECT/PIECE`, and the subject is mostly a release. The
evidence page has a row for each family.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rankstep import registry
from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.hazards import hazards_of
from rankstep.patchset.series import all_series
from rankstep.stress.trtllm.command import ERAS
from rankstep.stress.vllm.layout import WORKERS
from rankstep.stress.vllm.scenarios import SCENARIOS
from releases import as_numbers, last_of_each_minor
from results import CHECKOUT, DIAGNOSIS, PATCHES, Result

# These stand for a run's Python and for its folder.
PYTHON, OUT = "{python}", "{out}"
OUTPUT = "output.log"
# The newest, and two that frameworks pin. They get every kind of run.
MAIN_RELEASES = ("0.36.0", "0.30.0", "0.24.0")
NEWEST = MAIN_RELEASES[0]
# The environment that `scripts/test` gives every extra.
_FULL_ENVIRONMENT = "0.20.2"
# Each that a vLLM from 0.27 requires, and the newest.
FLASHINFER_RELEASES = (
    *("0.6.16.post3", "0.6.18", "0.6.18.post1", "0.7.0.post1"),
    *("0.7.2.post1", "0.7.3", "0.7.6.post1", "0.7.8"),
)
_RANKSTEP = f"scripts/offline {PYTHON} -m rankstep"
_HAZARDS = [hazard.id for hazard in HAZARDS]


class Unfinished(Exception):
    """A run that has no result to store."""


@dataclass(frozen=True)
class Run:
    """Commands that take a few minutes, and how to read their result from the run's folder."""

    name: str
    minutes: float
    commands: Sequence[str] = field(hash=False)
    # It gets the folder and the last command's exit status.
    read: Callable[[Path, int], Result]
    # The vLLM in its environment.
    release: str = _FULL_ENVIRONMENT
    # The hashes that its result depends on.
    code: tuple[str, ...] = ("vllm",)
    # Whether it needs the whole machine.
    alone: bool = False
    flashinfer: str | None = None

    @property
    def family(self) -> str:
        return self.name.split("/")[0]

    @property
    def subject(self) -> str:
        return self.name.split("/")[1]


def read_stress(out: Path, status: int) -> Result:
    """The counts are of the overlay's arm alone."""
    summaries = [json.loads(path.read_text()) for path in sorted(out.glob("*/run.json"))]
    if not summaries or status not in (0, 1, 3):
        raise Unfinished
    rows = [row for summary in summaries for row in summary["results"]]
    has_records = summaries[0]["options"]["record"]
    verdicts: dict[str, dict[str, str]] = {}
    counts: Counter[str] = Counter()
    failures = []
    known = {hazard.id for engine in registry.ENGINES for hazard in hazards_of(engine)}
    for row in rows:
        name, verdict = row["scenario"], row["verdict"]
        # An autotuner's scenario may hold by ending in an error, or in the watchdog's report.
        outcome = row["outcome"] if row["outcome"] in ("named error", "watchdog") else verdict
        verdicts.setdefault(row["arm"], {})[name] = outcome
        if row["arm"] == "overlay":
            counts.update(cycles=row["cycles"], tokens=row["tokens_checked"])
        elif verdict == "hang" and has_records and name in known and row["diagnosed"] != name:
            failures.append(f"diagnose names {name} as {row['diagnosed']}")
    # Where no overlay ran, a failure is the finding that the run is for.
    for summary in summaries:
        if summary["exit_status"] and "overlay" in summary["options"]["arms"]:
            failures.append(summary["conclusion"])
    return {"failures": failures, "verdicts": verdicts, "counts": dict(+counts)}


def read_bench(out: Path, status: int) -> Result:
    result = read_stress(out, status)
    figures: dict[str, dict[str, dict[str, float]]] = {}
    for figure in json.loads((out / "bench/bench.json").read_text())["figures"]:
        kept = {key: figure[key] for key in ("median", "median_forwards", "samples")}
        figures.setdefault(figure["name"], {})[figure["arm"]] = kept
    return result | {"figures": figures}


def read_status(out: Path, status: int) -> Result:
    if status not in (0, 1):
        raise Unfinished
    last_line = (out / OUTPUT).read_text(errors="replace").strip().rpartition("\n")[2]
    # Any other line may name a path of this machine.
    said = {"pytest": last_line.strip("= ")} if " passed" in last_line else {}
    return {"failures": ["its exit status is 1"] if status else [], **said}


def read_figures(out: Path, status: int) -> Result:
    if status:
        raise Unfinished
    text = "\n" + (out / OUTPUT).read_text()
    return {
        "failures": [],
        "figures": json.JSONDecoder().raw_decode(text, text.index("\n{") + 1)[0],
    }


def read_start(out: Path, status: int) -> Result:
    pattern = r"(?s)([\d.]+) ms bare, ([\d.]+) ms.*start: (\d+) ms to load"
    if not (times := re.search(pattern, (out / OUTPUT).read_text())):
        raise Unfinished
    added = round(float(times[2]) - float(times[1]), 1)
    return {
        "failures": [],
        "figures": {"ms a Python start": added, "ms an engine's start": int(times[3])},
    }


def read_unseen(release: str) -> Callable[[Path, int], Result]:
    def read(out: Path, status: int) -> Result:
        if status:
            raise Unfinished
        row = json.loads((CHECKOUT / "ci/unseen_results.json").read_text())[release]
        return {"failures": [], "lost": row["lost"], "qualify": row.get("qualify")}

    return read


def by_worker(words: list[str]) -> dict[str, list[str]]:
    """Each scenario goes to the quickest worker that can run it, and `--all` to the light one."""
    shares: dict[str, list[str]] = {}
    for word in words:
        needs = SCENARIOS[word].needs if word in SCENARIOS else ()
        of_worker = WORKERS["emulated"].intersection(needs)
        worker = next(name for name, offers in WORKERS.items() if of_worker <= offers)
        shares.setdefault(worker, []).append(word)
    return shares


def _stress(words: str, folder: str = "stress") -> str:
    return f"{_RANKSTEP} stress {words} --out {OUT}/{folder}"


def _on_vllm(name: str, minutes: float, words: str) -> Run:
    code = ("vllm", DIAGNOSIS) if "--record" in words else ("vllm",)
    return Run(name, minutes, [_stress(words)], read_stress, name.split("/")[1], code)


def _on_each_worker(words: list[str], flags: str = "") -> list[str]:
    shares = by_worker(words).items()
    return [_stress(f"{' '.join(s)} --worker {worker} {flags}", worker) for worker, s in shares]


def _matrix(release: str) -> Run:
    is_main = release in MAIN_RELEASES
    words = ["--all", *_HAZARDS] if is_main else [*_HAZARDS, "hammer", "explore"]
    commands = _on_each_worker(words)
    return Run(f"matrix/{release}", 4.5 if is_main else 2.5, commands, read_stress, release)


def _stock(release: str) -> Iterator[Run]:
    for worker, names in by_worker(_HAZARDS).items():
        commands = [_stress(f"{' '.join(names)} --worker {worker} --stock")]
        minutes = 4 if worker == "light" else 0.5
        yield Run(f"stock/{release}/{worker}", minutes, commands, read_stress, release, code=())


def _in_fours(name: str, scenarios: list[str], flags: str) -> Iterator[Run]:
    for piece, start in enumerate(range(0, len(scenarios), 4), 1):
        yield _on_vllm(f"{name}/{piece}", 1.5, f"{' '.join(scenarios[start : start + 4])} {flags}")


def _weights(release: str) -> Iterator[Run]:
    names = [name for name in SCENARIOS if name.startswith(("torn-weights", "weights-"))]
    yield _on_vllm(f"weights/{release}", 2, f"{' '.join(names)} --worker real")
    names = [name for name in names if not name.startswith("weights-servers")]
    words = f"{' '.join(names)} --worker real --dense --tp 2"
    yield _on_vllm(f"weights-dense/{release}", 1.5, words)


def _seeded(name: str, pieces: int, minutes: float, words: str) -> list[Run]:
    """No two pieces of a family share a seed, whatever their releases."""
    first = 100 * as_numbers(name.split("/")[1])[1]
    numbers = range(1, pieces + 1)
    return [_on_vllm(f"{name}/{n}", minutes, f"{words} --seed {first + n}") for n in numbers]


def _faults() -> Iterator[Run]:
    """500 plans in all, over both workers, both sizes, HTTP and separate servers."""
    for piece in range(1, 21):
        release = MAIN_RELEASES[(piece - 1) % len(MAIN_RELEASES)]
        flags = f"--worker {'real' if piece % 5 == 0 else 'light'} --tp {2 - piece % 2}"
        flags += " --dense" if piece % 8 == 2 else ""
        flags += {3: " --topology serve", 7: " --topology external"}.get(piece % 10, "")
        words = f"explore-faults --cycles 25 --seed {piece} {flags}"
        yield _on_vllm(f"faults/{release}/{piece}", 2.5, words)


def _fast_pause() -> Iterator[Run]:
    sizes = {"dp2": "--dp 2", "dp4": "--dp 4", "pp2": "--pp 2"}
    layouts = {name: f"--worker emulated {size}" for name, size in sizes.items()}
    for layout, plans, minutes in (("dp2", 25, 2.5), ("dp4", 10, 3), ("pp2", 10, 3)):
        words = f"differential --compare --cycles {plans} {layouts[layout]}"
        yield from _seeded(f"differential-{layout}/{NEWEST}", 2, minutes, words)
    for layout, pieces, cycles in (("dp2", 6, 250), ("dp4", 2, 125), ("pp2", 2, 125)):
        words = f"hammer --cycles {cycles} {layouts[layout]}"
        yield from _seeded(f"hammer-{layout}/{NEWEST}", pieces, 3.5, words)


def _benchmarks() -> Iterator[Run]:
    layouts = {"dp2": "--dp 2", "dp1": "--dp 1", "tp2": "--dense --tp 2", "dp8": "--dp 8"}
    for way, topology in (("python", "python"), ("http", "serve")):
        for layout, flags in layouts.items():
            name = f"bench/{NEWEST}/{layout}-{way}"
            minutes = {"dp2": 6.5, "dp8": 9}.get(layout, 3.5)
            words = f"bench --samples 60 {flags} --topology {topology} --out {OUT}/bench"
            yield Run(name, minutes, [f"{_RANKSTEP} {words}"], read_bench, NEWEST, alone=True)
    every = (*registry.ENGINES, DIAGNOSIS)
    command = f"scripts/offline {PYTHON} scripts/bench_overhead.py"
    yield Run("overhead/wrappers", 0.5, [command], read_figures, code=every, alone=True)
    yield Run("overhead/start", 0.5, [f"{PYTHON} scripts/bench_start.py"], read_start, alone=True)
    for ranks, minutes in ((8, 0.1), (64, 0.2), (512, 2)):
        command = f"scripts/offline {PYTHON} scripts/bench_store.py {ranks} --pauses 6"
        yield Run(f"store/{ranks}", minutes, [command], read_figures, NEWEST, alone=True)
    for target, release in (("trtllm", None), ("flashinfer", "0.7.6.post1")):
        commands = [f"{_RANKSTEP} bench --target {target} --samples 10 --out {OUT}/bench"]
        name = f"warm-up/{target}"
        yield Run(name, 1, commands, read_bench, code=(target,), alone=True, flashinfer=release)


def _diagnosis() -> Iterator[Run]:
    flags = "--worker real --record"
    names = [name for name in SCENARIOS if name.startswith("named-")]
    yield from _in_fours(f"named/{NEWEST}", names, f"{flags} --tp 2")
    yield from _seeded(f"awkward-load/{NEWEST}", 3, 2.5, f"awkward-load {flags} --tp 2")


def _patches() -> Iterator[Run]:
    bases = sorted((s.base for s in all_series() if s.project == "vllm"), key=as_numbers)
    for base in reversed(bases):
        commands = [f"{PYTHON} ci/patch_matrix.py {base} --arm alone"]
        yield Run(f"patches/{base}", 2, commands, read_status, code=(PATCHES,))
    base, tests = bases[-1], f"{PYTHON} ci/upstream_tests.py"
    commands = [f"{PYTHON} ci/patch_matrix.py {base} --arm with-overlay"]
    yield Run(f"patches-overlay/{base}", 4, commands, read_status, code=(PATCHES, "vllm"))
    for arm, code in (("overlay", "vllm"), ("patched", PATCHES)):
        commands = [f"{tests} own {arm}"]
        yield Run(f"upstream-{arm}/{base}", 4, commands, read_status, base, code=(code,))


def _autotuners() -> Iterator[Run]:
    for era in reversed(ERAS):
        commands = [_stress(f"--target trtllm --era {era} --compare")]
        yield Run(f"trtllm/{era}", 4, commands, read_stress, code=("trtllm",))
    commands = [_stress("--target trtllm --era may --control pr-14240")]
    yield Run("trtllm-control/may", 2, commands, read_stress, code=())
    commands, code = [_stress("--target flashinfer --compare --record")], ("flashinfer", DIAGNOSIS)
    for release in reversed(FLASHINFER_RELEASES):
        name = f"flashinfer/{release}"
        yield Run(name, 2.5, commands, read_stress, code=code, flashinfer=release)


def _unseen(releases: list[str]) -> Iterator[Run]:
    for release in reversed(releases):
        commands = [f"{PYTHON} ci/unseen.py releases {release}"]
        yield Run(f"unseen/{release}", 1, commands, read_unseen(release))


def all_runs() -> Iterator[Run]:
    minors = last_of_each_minor()
    yield from map(_matrix, MAIN_RELEASES)
    for release in MAIN_RELEASES:
        yield from _weights(release)
    yield from _benchmarks()
    for release in MAIN_RELEASES:
        yield _on_vllm(f"dense/{release}", 1.5, "--dense --tp 2 --compare")
        yield _on_vllm(f"emulated/{release}", 6.5, "--worker emulated --compare")
        yield from _seeded(f"differential/{release}", 1, 3, "differential --compare --cycles 200")
        yield from _seeded(f"explore/{release}", 1, 1.5, "explore --cycles 300")
    yield from _fast_pause()
    yield from _faults()
    yield from _diagnosis()
    yield from _unseen(minors[1:])
    yield from _patches()
    yield from _autotuners()
    yield from (_matrix(release) for release in reversed(minors) if release not in MAIN_RELEASES)
    for release in reversed(minors):
        yield from _stock(release)
    every = (*registry.ENGINES, DIAGNOSIS, PATCHES)
    yield Run("tests/all", 20, ["scripts/test --all"], read_status, code=every, alone=True)
