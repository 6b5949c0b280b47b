"""Applies the fixes in this process, module by module, as an engine is imported."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from rankstep import registry
from rankstep.errors import UsageError
from rankstep.patching.engine import Engine, all_fixes, load_engine
from rankstep.patching.fix import Fix, Need
from rankstep.patching.ledger import Entry, Ledger, State, say
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.rivals import remember_classes
from rankstep.patching.settings import Mode, Settings, read_mode, read_settings
from rankstep.patching.shapes import Source
from rankstep.patching.variables import find_strays
from rankstep.patching.wrapping import CannotWrap, apply_fix

SEEN_MODULES: set[str] = set()


def activate(module: ModuleType) -> None:
    engine = load_engine(registry.engine_of(module.__name__))
    ledger = engine.ledger
    if ledger.mode is None:
        try:
            _open_ledger(engine, sys.modules[module.__name__.partition(".")[0]])
        except SystemExit:
            # A program that catches the refusal and imports again is refused again.
            ledger.mode = None
            raise
    for fix in engine.fixes:
        if module.__name__ in (fix.module, *fix.other_modules) and ledger.is_wanted(fix.name):
            _apply(fix, module, ledger)
    if ledger.mode is not Mode.OFF:
        engine.add_instruments(module)
        remember_classes(module)
    SEEN_MODULES.add(module.__name__)


def _read_settings(engine: Engine) -> Settings:
    try:
        return read_settings(engine.fixes)
    except UsageError:
        # One environment may serve several engines, so the variables may name another's fixes.
        return read_settings(all_fixes())


def _open_ledger(engine: Engine, package: ModuleType) -> None:
    ledger = engine.ledger
    ledger.mode = Mode.OFF
    try:
        ledger.mode = read_mode()
        settings = _read_settings(engine)
    except UsageError as error:
        ledger.report_gap(f"{error}; nothing is patched")
        return
    if settings.mode is Mode.OFF:
        return
    for stray in find_strays():
        say(stray)
    source = Source(Path(package.__path__[0]))
    found = engine.look_up_receipt(source)
    if found.problem:
        say(found.problem)
    plan = make_plan(engine.fixes, source, settings, found.receipt)
    if found.receipt and any(decision.by_receipt for decision in plan):
        ledger.receipt = found.receipt.digest
    for decision in plan:
        unapplied = State.LEFT_OUT if decision.leaves_gap else State.NOT_NEEDED
        state = State.ARMED if decision.apply else unapplied
        ledger.entries[decision.fix.name] = Entry(state, decision.reason)
    line = f"{engine.title} {getattr(package, '__version__', '(no version)')}: {_summarise(plan)}"
    if any(decision.leaves_gap for decision in plan):
        ledger.report_gap(line)
    else:
        say(line)


def _summarise(plan: list[Decision]) -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for decision in plan:
        if decision.apply:
            is_known = decision.need is Need.NEEDED and not decision.by_receipt
            outcome = "planned" if is_known else f"planned ({decision.reason})"
        elif decision.leaves_gap:
            outcome = f"left out ({decision.reason})"
        else:
            continue
        names[outcome].append(decision.fix.name)
    parts = [f"{', '.join(fixes)} {outcome}" for outcome, fixes in names.items()]
    if any(decision.apply for decision in plan):
        parts.append("none is in force until the ranks agree")
    return "; ".join(parts) or "no fix is needed"


def _apply(fix: Fix, module: ModuleType, ledger: Ledger) -> None:
    if lost := [name for name in fix.needs if ledger.is_lacking(name)]:
        ledger.leave_out([fix.name], f"it needs {lost[0]}")
        return
    try:
        apply_fix(fix, module, over_others=ledger.mode is Mode.FORCE)
    except CannotWrap as error:
        ledger.leave_out([fix.name], str(error))
    else:
        ledger.entries[fix.name] = Entry(State.ACTIVE, ledger.entries[fix.name].reason)
