"""Writes the parts of the README and of docs/ that come from the catalogue and the results.

Such a part stands between `<!-- generated: NAME -->` and `<!-- end -->`. A result of other code
than the present is always called out of date.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import results
from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.hazards import Hazard, hazards_of
from results import CHECKOUT, Hashes, Result
from runs import NEWEST, Run, all_runs

_PART = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FAILED = ("hang", "violation")
# For each family of runs: its row in the evidence, and its word for a cycle if those are counted.
_FAMILIES = {
    "matrix": ("Hazards and other scenarios", ""),
    "dense": ("Hazards of a dense model, TP=2", ""),
    "emulated": ("Hazards on the emulated GPU", ""),
    "weights": ("Torn weights, DP=2", ""),
    "weights-dense": ("Torn weights, dense, TP=2", ""),
    "faults": ("`explore-faults`", "plans"),
    "explore": ("`explore`", "plans"),
    "differential": ("Differential check", "plans"),
    "differential-dp2": ("Differential check, emulated, DP=2", "plans"),
    "differential-dp4": ("Differential check, emulated, DP=4", "plans"),
    "differential-pp2": ("Differential check, emulated, PP=2", "plans"),
    "hammer-dp2": ("`hammer`, emulated, DP=2", "cycles"),
    "hammer-dp4": ("`hammer`, emulated, DP=4", "cycles"),
    "hammer-pp2": ("`hammer`, emulated, PP=2", "cycles"),
    "named": ("`diagnose` names injected hangs", ""),
    "awkward-load": ("`diagnose` raises no false alarm", "waits"),
    "patches": ("The patches alone", ""),
    "patches-overlay": ("The patches under the overlay", ""),
    "upstream-overlay": ("vLLM's pause tests, with the overlay", ""),
    "upstream-patched": ("vLLM's pause tests, with the patches", ""),
    "tests": ("`scripts/test --all`", ""),
}
_MEASURES = {
    "cycle": "Pause, update and resume under load",
    "idle-cycle": "The same when idle",
    "sleep-cycle": "verl's abort, drain, sleep, wake-ups and resume",
    "paused-rpc": "RPC in a paused group",
    "unpaused-rpc": "RPC under load",
    "first-token-after-resume": "First token after a resume",
    "drain": "Drain without a pause",
    "throughput": "Throughput",
    "polled-throughput": "Throughput beside three pollers",
}
_LAYOUTS = {"dp1": "DP=1", "dp2": "DP=2", "dp8": "DP=8", "tp2": "Dense, TP=2"}
_OF_LAYOUTS = {
    "cycle": "Update under load",
    "idle-cycle": "Idle update",
    "sleep-cycle": "verl's",
    "paused-rpc": "Paused RPC",
    "throughput": "Throughput",
    "polled-throughput": "Polled",
}
_STOCK_ARMS = ("stock", "stock-interval-1")
_MAIN_BENCH = f"bench/{NEWEST}/dp2-python"
_NOT_MEASURED = "This has not been measured yet.\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (headings, *rows)]
    return "".join([lines[0], "|---" * len(headings) + "|\n", *lines[1:]]) if lines[1:] else ""


class Parts:
    """Each public method gives the part that has its name."""

    def __init__(self, stored: dict[str, Result], hashes: Hashes) -> None:
        self._stored, self._hashes, self._runs = stored, hashes, list(all_runs())

    def hazards(self) -> str:
        headings = "Hazard", "vLLM", "What you see, and why", "Fix"
        scopes = dict.fromkeys(hazard.scope for hazard in HAZARDS)
        return "\n".join(
            f"## {scope[0].upper()}{scope[1:]}\n\n"
            + table(headings, (_hazard_row(h) for h in HAZARDS if h.scope == scope))
            for scope in sorted(scopes, key=len)
        )

    def trtllm(self) -> str:
        rows = [
            [f"`{h.id}`", _sentence(h.symptom), ", ".join(f"`{fix}`" for fix in h.fixes)]
            for h in hazards_of("trtllm")
        ]
        return table(["Hazard", "What you see", "Fix"], rows)

    def stock(self) -> str:
        found = self._of("stock")
        verdicts = [v for result in found.values() for v in result["verdicts"]["stock"].values()]
        counts, releases = Counter(verdicts), {run.subject for run in found}
        return (
            f"On {len(releases)} minor releases of stock vLLM, {len(verdicts)} runs of the "
            f"hazards' scenarios gave {counts['hang']} hangs and {counts['violation']} wrong "
            "results.\n"
        )

    def runs(self) -> str:
        rows, missing = [], []
        for family, (title, unit) in _FAMILIES.items():
            planned = sum(run.family == family for run in self._runs)
            if not (found := self._of(family)):
                missing.append(f"`{family}`")
            for is_current in (True, False):
                if some := {r: e for r, e in found.items() if self._is_current(e) == is_current}:
                    releases = _span(run.subject for run in some) if family != "tests" else ""
                    said = _outcome(some, unit)
                    said = said if is_current else f"*Out of date:* {said}"
                    rows.append([title, releases, f"{len(some)} of {planned}", said])
        text = f"The hash of the overlay for vLLM is `{self._hashes['vllm']}`.\n\n"
        text += table(["What", "vLLM", "Runs made", "Result"], rows)
        return text + (f"\nThese have no result: {', '.join(missing)}.\n" if missing else "")

    def unseen(self) -> str:
        if not (found := self._of("unseen")):
            return _NOT_MEASURED
        groups: dict[str, list[str]] = {}
        for run, result in reversed(found.items()):
            # Without fast-pause a job is only slower.
            if set(result["lost"]) <= {"fast-pause"}:
                outcome = "Keeps every cure"
            else:
                passes = "passes" if result["qualify"] == 0 else "does not pass"
                outcome = f"Loses a cure, and `qualify` {passes}"
            groups.setdefault(outcome, []).append(run.subject.rpartition(".")[0])
        rows = [[outcome, ", ".join(releases)] for outcome, releases in groups.items()]
        return table(["Outcome", "Releases"], rows) + self._age(found.values())

    def autotuners(self) -> str:
        rows, used = [], []
        for family, name in (("trtllm", "Stand-in"), ("flashinfer", "FlashInfer")):
            alike: dict[tuple[str, ...], list[str]] = {}
            for run, result in reversed(self._of(family).items()):
                used.append(result)
                stock, own = (Counter(result["verdicts"][a].values()) for a in ("stock", "overlay"))
                numbers = (
                    own.total(),
                    sum(stock[verdict] for verdict in _FAILED),
                    own["named error"] + own["watchdog"],
                    sum(own[verdict] for verdict in (*_FAILED, "inconclusive")),
                )
                alike.setdefault(tuple(map(str, numbers)), []).append(run.subject)
            rows += [[f"{name} {', '.join(each)}", *numbers] for numbers, each in alike.items()]
        headings = "Autotuner", "Scenarios", "Stock fails", "Overlay reports", "Overlay fails"
        return table(headings, rows) + self._age(used) or _NOT_MEASURED

    def speed(self) -> str:
        if not (result := self._stored.get(_MAIN_BENCH)):
            return _NOT_MEASURED
        rows = []
        for name, title in _MEASURES.items():
            if arms := result["figures"].get(name):
                unit = "tokens/s" if "throughput" in name else "ms"
                cells = [_median(arms.get(arm)) for arm in (*_STOCK_ARMS, "overlay")]
                rows.append([f"{title} ({unit})", *cells, _ratio(result, name)])
        text = table(["Measure", "Stock", "Tuned stock", "Overlay", "Ratio"], rows)
        return f"{text}\nThat was vLLM {NEWEST} on {result['machine']}.\n{self._age([result])}"

    def layouts(self) -> str:
        rows, found = [], self._of("bench")
        for run, result in found.items():
            layout, way = run.name.rpartition("/")[2].split("-")
            if run.name != _MAIN_BENCH and "cycle" in result["figures"]:
                ratios = [_ratio(result, n) if n in result["figures"] else "" for n in _OF_LAYOUTS]
                forwards = [
                    f"{figure['median_forwards']:g}"
                    for figure in result["figures"]["cycle"].values()
                ]
                title = f"{_LAYOUTS[layout]}, {'HTTP' if way == 'http' else 'Python'}"
                rows.append([title, *ratios, "/".join(forwards)])
        headings = "Deployment", *_OF_LAYOUTS.values(), "Forwards"
        return table(headings, rows) + self._age(found.values()) if rows else _NOT_MEASURED

    def overhead(self) -> str:
        rows, used = [], []
        for result in self._of("overhead").values():
            used.append(result)
            for key, value in result["figures"].items():
                unit, _, what = key.partition(" ")
                what = f"Time {what}" if what.startswith("to ") else f"Added to {what}"
                rows.append([what, f"{value:g} {'µs' if unit == 'us' else unit}"])
        for run, result in self._of("warm-up").items():
            used.append(result)
            rows.append([f"Warm-up of `{run.subject}`", f"{_ratio(result, 'warm-up')} of stock's"])
        for run, result in self._of("store").items():
            used.append(result)
            counts = [
                f"{value['busiest']:g} {name}"
                for name, value in result["figures"].items()
                if isinstance(value, dict) and "store" in name
            ]
            rows.append(
                [
                    f"One update, busiest of {run.subject} ranks",
                    ", ".join(counts).replace("looks", "reads"),
                ]
            )
        return table(["What", "Figure"], rows) + self._age(used) or _NOT_MEASURED

    def headlines(self) -> str:
        lines = []
        for families, what in (
            (("matrix", "dense", "emulated"), "Known faults and other scenarios"),
            (("weights", "weights-dense"), "Updates that fail or are cut short"),
            (("faults",), "Random calls with an injected fault"),
            ([f for f in _FAMILIES if "differential" in f], "Random calls, compared with stock"),
        ):
            found = {run: result for f in families for run, result in self._of(f).items()}
            current = {run: result for run, result in found.items() if self._is_current(result)}
            if some := current or found:
                said = _outcome(some, _FAMILIES[families[0]][1])
                age = "" if current else " (out of date)"
                lines.append(f"- {what}, on vLLM {_span(r.subject for r in some)}: {said}{age}.\n")
        if (result := self._stored.get(_MAIN_BENCH)) and "cycle" in result["figures"]:
            age = "" if self._is_current(result) else " (out of date)"
            lines.append(
                f"- Against stock's fastest setting, a pause, update and resume take "
                f"{_ratio(result, 'cycle')} of the time, an RPC in a paused group takes "
                f"{_ratio(result, 'paused-rpc')}, and the throughput while workers are polled is "
                f"{_ratio(result, 'polled-throughput')}{age}.\n"
            )
        return "".join(lines) or "The long runs have not been made with this code yet.\n"

    def _of(self, family: str) -> dict[Run, Result]:
        runs = (run for run in self._runs if run.family == family and run.name in self._stored)
        return {run: self._stored[run.name] for run in runs}

    def _is_current(self, result: Result) -> bool:
        return results.is_current(result, self._hashes)

    def _age(self, used: Iterable[Result]) -> str:
        commits = sorted({result["commit"] for result in used if not self._is_current(result)})
        if not commits:
            return ""
        return f"\n*Out of date:* the code has changed since these runs ({', '.join(commits)}).\n"


def _outcome(found: dict[Run, Result], unit: str) -> str:
    if failed := [f"`{run.name}`" for run, result in found.items() if result["failures"]]:
        return f"**failed** in {', '.join(failed)}"
    counts: Counter[str] = Counter()
    for result in found.values():
        counts.update(result.get("counts", {}))
        counts.update(scenarios=len(result.get("verdicts", {}).get("overlay", ())))
    if unit:
        return f"all {counts['cycles']:,} {unit} pass"
    return f"all {counts['scenarios']:,} scenario runs pass" if counts["scenarios"] else "passed"


def _span(releases: Iterable[str]) -> str:
    minors = sorted({int(release.split(".")[1]) for release in releases})
    if len(minors) > 3 and len(minors) == minors[-1] - minors[0] + 1:
        return f"0.{minors[0]} to 0.{minors[-1]}"
    return ", ".join(f"0.{minor}" for minor in minors)


def _median(figure: dict[str, float] | None) -> str:
    return f"{figure['median']:,.{1 if figure['median'] < 10 else 0}f}" if figure else ""


def _ratio(result: Result, measure: str) -> str:
    """The overlay's median over that of the better of stock's settings."""
    arms = result["figures"].get(measure, {})
    stock = [arms[arm]["median"] for arm in _STOCK_ARMS if arm in arms]
    best = (max if "throughput" in measure else min)(stock, default=0)
    return f"{arms['overlay']['median'] / best:,.2f}" if best and "overlay" in arms else "unknown"


def _hazard_row(hazard: Hazard) -> list[str]:
    text = " ".join(map(_sentence, (hazard.symptom, hazard.cause)))
    text += "".join(f" [#{url.rpartition('/')[2]}]({url})" for url in hazard.upstream)
    fixes = ", ".join(f"`{fix}`" for fix in hazard.fixes)
    return [f"`{hazard.id}`", hazard.releases.removeprefix("vLLM "), text, fixes]


def _sentence(text: str) -> str:
    text = re.sub(r"\w+_\w+", r"`\g<0>`", text)
    return f"{text[0].upper()}{text[1:]}."


def filled(page: str, parts: Parts) -> str:
    return _PART.sub(lambda part: part[1] + getattr(parts, part[2])() + part[3], page)


def write_pages() -> None:
    parts = Parts(results.stored(), results.current_hashes())
    for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")):
        page.write_text(filled(page.read_text(), parts))
