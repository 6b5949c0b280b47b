"""Applies the fixes in this process, module by module, as an engine is imported."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType

from rankstep import worker_calls
from rankstep.errors import UsageError
from rankstep.fixes import ALL_FIXES, FIXES, TRTLLM_FIXES
from rankstep.patching.fix import Fix, Need
from rankstep.patching.ledger import LEDGER, TRTLLM_LEDGER, Entry, Ledger, State, say
from rankstep.patching.plan import Decision, make_plan
from rankstep.patching.rivals import remember_classes
from rankstep.patching.settings import Mode, read_mode, read_record_folder, read_settings
from rankstep.patching.shapes import Source
from rankstep.patching.variables import find_strays
from rankstep.patching.wrapping import CannotWrap, apply_fix
from rankstep.recorder import trtllm as trtllm_recorder
from rankstep.recorder import vllm as vllm_recorder

_ENGINES = {
    "vllm": ("vLLM", FIXES, LEDGER),
    "tensorrt_llm": ("TensorRT-LLM", TRTLLM_FIXES, TRTLLM_LEDGER),
}
SEEN_MODULES: set[str] = set()


def activate(module: ModuleType) -> None:
    package = module.__name__.partition(".")[0]
    _, fixes, ledger = _ENGINES[package]
    if ledger.mode is None:
        try:
            _open_ledger(package)
        except SystemExit:
            # A program that catches the refusal and imports again is refused again.
            ledger.mode = None
            raise
    for fix in fixes:
        if module.__name__ in (fix.module, *fix.other_modules) and ledger.is_wanted(fix.name):
            _apply(fix, module, ledger)
    if ledger.mode is not Mode.OFF:
        _add_instruments(module)
        remember_classes(module)
    SEEN_MODULES.add(module.__name__)


def _add_instruments(module: ModuleType) -> None:
    """They change no protocol, so they need no agreement, and `observe` has them too."""
    if module.__name__ == worker_calls.MODULE:
        worker_calls.install(module)
    for recorder in (vllm_recorder, trtllm_recorder):
        if module.__name__ in recorder.MODULES and (folder := read_record_folder()):
            recorder.install(module, folder)


def _open_ledger(package: str) -> None:
    title, fixes, ledger = _ENGINES[package]
    ledger.mode = Mode.OFF
    try:
        ledger.mode = read_mode()
        settings = read_settings(ALL_FIXES)
    except UsageError as error:
        ledger.report_gap(f"{error}; nothing is patched")
        return
    if settings.mode is Mode.OFF:
        return
    for stray in find_strays():
        say(stray)
    engine = sys.modules[package]
    plan = make_plan(fixes, Source(Path(engine.__path__[0])), settings)
    for decision in plan:
        unapplied = State.LEFT_OUT if decision.leaves_gap else State.NOT_NEEDED
        state = State.ARMED if decision.apply else unapplied
        ledger.entries[decision.fix.name] = Entry(state, decision.reason)
    line = f"{title} {getattr(engine, '__version__', '(no version)')}: {_summarise(plan)}"
    if any(decision.leaves_gap for decision in plan):
        ledger.report_gap(line)
    else:
        say(line)


def _summarise(plan: list[Decision]) -> str:
    names: dict[str, list[str]] = defaultdict(list)
    for decision in plan:
        if decision.apply:
            outcome = "planned" if decision.need is Need.NEEDED else f"planned ({decision.reason})"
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
