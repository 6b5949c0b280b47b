"""Applies the fixes in this process, module by module, as vLLM's engine is imported."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from rankstep.errors import UsageError
from rankstep.fixes import FIXES
from rankstep.patching.fix import Fix, Need
from rankstep.patching.ledger import LEDGER, Entry, State, say
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.settings import Mode, read_mode, read_settings
from rankstep.patching.shapes import Source
from rankstep.patching.wrapping import CannotWrap, apply_fix, find_displacement


def activate(module: ModuleType) -> None:
    if LEDGER.mode is None:
        try:
            _open_ledger()
        except SystemExit:
            # A program that catches the refusal and imports again is refused again.
            LEDGER.mode = None
            raise
    for fix in FIXES:
        if fix.module == module.__name__ and LEDGER.is_wanted(fix.name):
            _apply(fix, module)


def audit() -> None:
    """Notice wrappers that another project has replaced since."""
    for fix in FIXES:
        if LEDGER.is_active(fix.name) and (displacement := find_displacement(fix)):
            LEDGER.leave_out([fix.name], displacement)


def _open_ledger() -> None:
    LEDGER.mode = Mode.OFF
    try:
        LEDGER.mode = read_mode()
        settings = read_settings(FIXES)
    except UsageError as error:
        LEDGER.report_gap(f"{error}; nothing is patched")
        return
    if settings.mode is Mode.OFF:
        return
    vllm = sys.modules["vllm"]
    plan = make_plan(FIXES, Source(Path(vllm.__path__[0])), settings)
    for decision in plan:
        unapplied = State.LEFT_OUT if decision.leaves_gap else State.NOT_NEEDED
        state = State.ARMED if decision.apply else unapplied
        LEDGER.entries[decision.fix.name] = Entry(state, decision.reason)
    line = f"vLLM {getattr(vllm, '__version__', '(no version)')}: {_summarise(plan)}"
    if any(decision.leaves_gap for decision in plan):
        LEDGER.report_gap(line)
    else:
        say(line)


def _summarise(plan: list[Decision]) -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for decision in plan:
        if decision.apply:
            outcome = "on" if decision.need is Need.NEEDED else f"on ({decision.reason})"
        elif decision.leaves_gap:
            outcome = f"left out ({decision.reason})"
        else:
            continue
        names[outcome].append(decision.fix.name)
    parts = [f"{', '.join(fixes)} {outcome}" for outcome, fixes in names.items()]
    return "; ".join(parts) or "no fix is needed"


def _apply(fix: Fix, module: ModuleType) -> None:
    if lost := [name for name in fix.needs if LEDGER.is_lacking(name)]:
        LEDGER.leave_out([fix.name], f"it needs {lost[0]}")
        return
    try:
        apply_fix(fix, module, over_others=LEDGER.mode is Mode.FORCE)
    except CannotWrap as error:
        LEDGER.leave_out([fix.name], str(error))
    else:
        LEDGER.entries[fix.name] = Entry(State.ACTIVE, LEDGER.entries[fix.name].reason)
