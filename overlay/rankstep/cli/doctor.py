"""`rankstep doctor`."""

from __future__ import annotations

import argparse
import json
import platform
import sys
from dataclasses import asdict, replace
from typing import Any

from rankstep import __version__, boot
from rankstep.cli.install_hints import install_command
from rankstep.errors import ExitStatus
from rankstep.exposure import (
    Status,
    assess,
    assess_tuner,
    find_package,
    find_trigger,
    plan_for_install,
    plan_for_tuner,
)
from rankstep.fixes import ALL_FIXES
from rankstep.fixes.vllm.revision import REVISION
from rankstep.hazards import HAZARDS, NOT_COVERED
from rankstep.patching.fix import Need
from rankstep.patching.plan import Decision
from rankstep.patching.settings import Settings, read_record_folder, read_settings
from rankstep.patching.shapes import Source
from rankstep.patching.variables import find_strays, find_unwritable
from rankstep.rehearsal import Rehearsal, rehearse
from rankstep.tuner_hazards import TUNER_HAZARDS

SUMMARY = "Say which hazards this install has, and which fixes apply."
FORMAT = 1
_LONGEST_REASON = 80
_NO_HOOK = "this Python did not run rankstep.pth"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    report = _examine(read_settings(ALL_FIXES))
    print(json.dumps(report, indent=2) if options.json else "\n".join(_lines(report)))
    return int(report["exit_status"])


def _if_loaded(plan: list[Decision], loaded: bool) -> list[Decision]:
    return [replace(d, apply=False, reason=_NO_HOOK) if d.apply and not loaded else d for d in plan]


def _beside_plugins(decision: Decision, rehearsal: Rehearsal) -> Decision:
    name = decision.fix.name
    if decision.apply and name in rehearsal.lost:
        return replace(decision, need=Need.NEEDED, apply=False, reason=rehearsal.lost[name])
    if decision.apply and name in rehearsal.in_doubt:
        return replace(decision, need=Need.UNKNOWN, apply=False, reason=rehearsal.in_doubt[name])
    return decision


def _warnings() -> list[str]:
    folder = read_record_folder()
    unwritable = find_unwritable(folder) if folder else None
    return [*find_strays(), *([unwritable] if unwritable else [])]


def _examine(settings: Settings) -> dict[str, Any]:
    trigger, trtllm = find_trigger(), Source.installed("tensorrt_llm")
    vllm_plan = _if_loaded(plan_for_install(settings), trigger is not None)
    rehearsal = rehearse() if any(decision.apply for decision in vllm_plan) else Rehearsal()
    vllm_plan = [_beside_plugins(decision, rehearsal) for decision in vllm_plan]
    # TensorRT-LLM has no plugins, so only the hook reaches it.
    tuner_plan = _if_loaded(plan_for_tuner(trtllm, settings), boot.is_installed())
    plan = vllm_plan + tuner_plan
    exposures = assess(vllm_plan) + assess_tuner(trtllm, tuner_plan)
    statuses = {exposure.status for exposure in exposures}
    exit_status = ExitStatus.HOLDS
    if Status.EXPOSED in statuses:
        exit_status = ExitStatus.FAILS
    elif Status.UNKNOWN in statuses:
        exit_status = ExitStatus.INCONCLUSIVE
    engines = {name: find_package(name) for name in ("vllm", "tensorrt_llm")}
    return {
        "format": FORMAT,
        "rankstep": __version__,
        "python": {"version": platform.python_version(), "path": sys.executable},
        "mode": settings.mode.value,
        "peer_timeout": settings.peer_timeout,
        "trigger": trigger,
        "engines": {name: package and asdict(package) for name, package in engines.items()},
        "protocol": REVISION,
        "plugins": asdict(rehearsal),
        "warnings": _warnings(),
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
        "not_covered": NOT_COVERED,
        "exit_status": int(exit_status),
    }


def _lines(report: dict[str, Any]) -> list[str]:
    python, engines = report["python"], report["engines"]
    lines = [
        f"rankstep      {report['rankstep']}, mode {report['mode']}, "
        + (f"loaded by its {report['trigger']}" if report["trigger"] else f"inactive: {_NO_HOOK}"),
        f"Python        {python['version']} ({python['path']})",
        f"vLLM          {_describe(engines['vllm'])}",
        f"TensorRT-LLM  {_describe(engines['tensorrt_llm'])}",
    ]
    if names := report["plugins"]["names"]:
        remarks = filter(None, (", ".join(names), report["plugins"]["overruling"]))
        lines.append(f"vLLM plugins  {'; '.join(remarks)}")
    lines += [*(f"Warning       {warning}" for warning in report["warnings"]), ""]
    # A long reason is given once, below the tables that refer to it.
    reasons = dict.fromkeys(fix["reason"] for fix in report["fixes"] if not fix["applies"])
    notes = [reason for reason in reasons if len(reason) > _LONGEST_REASON]

    def brief(reason: str) -> str:
        return f"see note {notes.index(reason) + 1}" if reason in notes else reason

    if not any(engines.values()):
        lines += [
            "This Python has no vLLM and no TensorRT-LLM, so there is nothing to fix. Install",
            "rankstep where your engines run, on every node. It knows these hazards:",
            *(f"  {h.id:<26}{h.releases}: {h.symptom}" for h in (*HAZARDS, *TUNER_HAZARDS)),
            f"To see one hang and be cured without a GPU, run {install_command('vllm')},",
            "and then `rankstep stress --compare`.",
        ]
    else:
        lines.append("Hazards (vLLM: MoE models with data parallelism; TensorRT-LLM: TP above 1)")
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
                state = "in doubt" if fix["name"] in report["plugins"]["in_doubt"] else "left out"
                lines.append(f"  {fix['name']:<26}{state:<16}{brief(fix['reason'])}")
        for number, note in enumerate(notes, 1):
            lines += ["", f"Note {number}: {note}"]
    if engines["tensorrt_llm"]:
        lines += ["", "The TensorRT-LLM fixes have run on CPUs only, never inside a real engine."]
    return [*lines, "", "Neither checked nor cured", *(f"  {gap}" for gap in NOT_COVERED)]


def _describe(package: dict[str, str] | None) -> str:
    return f"{package['version']} ({package['path']})" if package else "not installed"
