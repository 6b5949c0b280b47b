"""`rankstep doctor`."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from dataclasses import asdict
from typing import Any

from rankstep import __version__, registry
from rankstep.errors import ExitStatus
from rankstep.exposure import NO_HOOK, Examination, Status, find_package
from rankstep.hazards import hazards_of
from rankstep.install_hints import install_command
from rankstep.patching.engine import all_fixes, load_engine
from rankstep.patching.fix import Need
from rankstep.patching.settings import Settings, read_record_folder, read_settings
from rankstep.patching.variables import find_strays, why_unwritable

SUMMARY = "Say which hazards this install has, and which fixes apply."
FORMAT = 1
_LONGEST_REASON = 80


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    settings = read_settings(all_fixes())
    found = {name: registry.load(name, "exposure").examine(settings) for name in registry.ENGINES}
    report = _report(settings, list(found.values()))
    print(json.dumps(report, indent=2) if options.json else "\n".join(_lines(report, found)))
    return int(report["exit_status"])


def _warnings(found: list[Examination]) -> list[str]:
    warnings = [*find_strays(), *(warning for each in found for warning in each.warnings)]
    if (folder := read_record_folder()) and (cause := why_unwritable(folder)):
        warnings.append(
            f"RANKSTEP_DIR={folder} cannot be written ({cause}), so nothing is recorded"
        )
    return warnings


def _report(settings: Settings, found: list[Examination]) -> dict[str, Any]:
    plan = [decision for each in found for decision in each.plan]
    exposures = [exposure for each in found for exposure in each.exposures]
    statuses = {exposure.status for exposure in exposures}
    exit_status = ExitStatus.HOLDS
    if Status.EXPOSED in statuses:
        exit_status = ExitStatus.FAILS
    elif Status.UNKNOWN in statuses:
        exit_status = ExitStatus.INCONCLUSIVE
    engines = {name: find_package(name) for name in registry.PACKAGES.values()}
    return {
        "format": FORMAT,
        "rankstep": __version__,
        "python": {"version": platform.python_version(), "path": sys.executable},
        "mode": settings.mode.value,
        "peer_timeout": settings.peer_timeout,
        "trigger": next((each.trigger for each in found if each.trigger), None),
        "engines": {name: package and asdict(package) for name, package in engines.items()},
        **{name: value for each in found for name, value in each.fields.items()},
        "warnings": _warnings(found),
        "hazards": [
            {**asdict(e.hazard), "status": e.status.value, "reason": e.reason} for e in exposures
        ],
        "fixes": [
            {
                "name": d.fix.name,
                "summary": d.fix.summary,
                "need": d.need.value,
                "applies": d.apply,
                "reason": d.reason,
            }
            for d in plan
        ],
        "not_covered": [
            gap for name in registry.ENGINES for gap in registry.load(name, "hazards").NOT_COVERED
        ],
        "exit_status": int(exit_status),
    }


def _lines(report: dict[str, Any], found: dict[str, Examination]) -> list[str]:
    python, engines = report["python"], report["engines"]
    titles = {name: load_engine(name).title for name in found}
    trigger = f"loaded by its {report['trigger']}" if report["trigger"] else f"inactive: {NO_HOOK}"
    headers = [
        ("rankstep", f"{report['rankstep']}, mode {report['mode']}, {trigger}"),
        ("Python", _describe(python)),
        *((titles[name], _describe(engines[registry.PACKAGES[name]])) for name in found),
        *(header for each in found.values() for header in each.headers.items()),
        *(("Warning", warning) for warning in report["warnings"]),
    ]
    lines = [*(f"{label:<14}{text}" for label, text in headers), ""]
    # A long reason is given once, below the tables that refer to it.
    reasons = dict.fromkeys(fix["reason"] for fix in report["fixes"] if not fix["applies"])
    notes = [reason for reason in reasons if len(reason) > _LONGEST_REASON]

    def brief(reason: str) -> str:
        return f"see note {notes.index(reason) + 1}" if reason in notes else reason

    if not any(engines.values()):
        lines += [
            f"This Python has no {' and no '.join(titles.values())}, so there is nothing to fix.",
            "Install rankstep where your engines run, on every node. It knows these hazards:",
            *(f"  {h.id:<26}{h.releases}: {h.symptom}" for e in found for h in hazards_of(e)),
            f"To see one hang and be cured without a GPU, run {install_command(*[*engines][:1])},",
            "and then `rankstep stress --compare`.",
        ]
    else:
        scopes = "; ".join(f"{titles[name]}: {each.scope}" for name, each in found.items())
        lines.append(f"Hazards ({scopes})")
        for hazard in report["hazards"]:
            lines.append(f"  {hazard['id']:<26}{hazard['status']:<16}{brief(hazard['reason'])}")
            if hazard["status"] not in (
                Status.FIXED_UPSTREAM,
                Status.PATCHED,
                Status.NOT_APPLICABLE,
            ):
                lines.append(f"  {'':<26}symptom: {hazard['symptom']}")
        lines += ["", "Fixes"]
        for fix in report["fixes"]:
            if fix["applies"]:
                lines.append(f"  {fix['name']:<26}{'applies':<16}{fix['summary']}")
            elif fix["need"] == Need.NOT_ENABLED:
                lines.append(f"  {fix['name']:<26}{'opt-in':<16}{fix['summary']}")
            elif fix["need"] == Need.PATCHED:
                lines.append(f"  {fix['name']:<26}{'not needed':<16}{fix['reason']}")
            elif fix["need"] not in (Need.FIXED_UPSTREAM, Need.NOT_APPLICABLE):
                in_doubt = any(fix["name"] in each.in_doubt for each in found.values())
                state = "in doubt" if in_doubt else "left out"
                lines.append(f"  {fix['name']:<26}{state:<16}{brief(fix['reason'])}")
        for number, note in enumerate(notes, 1):
            lines += ["", f"Note {number}: {note}"]
    lines += [line for each in found.values() if each.caveat for line in ("", each.caveat)]
    return [*lines, "", "Neither checked nor cured", *(f"  {gap}" for gap in report["not_covered"])]


def _describe(package: dict[str, str] | None) -> str:
    return f"{package['version']} ({package['path']})" if package else "not installed"
