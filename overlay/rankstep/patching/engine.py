"""What an engine's folder tells the overlay, in its `engine.py`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from rankstep import registry
from rankstep.patching.fix import Fix
from rankstep.patching.ledger import Ledger
from rankstep.patching.receipt import Lookup, Subject, look_up_receipt, receipt_path
from rankstep.patching.shapes import Source


@dataclass(frozen=True)
class Engine:
    """An inference engine that rankstep can patch."""

    title: str
    fixes: tuple[Fix, ...]
    ledger: Ledger
    # Called with each watched module. Instruments change no protocol, so `observe` has them too.
    add_instruments: Callable[[ModuleType], None]
    # For an engine that `rankstep qualify` can vouch for.
    describe_install: Callable[[Source], Subject] | None = None

    def look_up_receipt(self, source: Source) -> Lookup:
        if describe := self.describe_install:
            return look_up_receipt(lambda: describe(source))
        return Lookup(receipt_path())


def load_engine(name: str) -> Engine:
    engine: Engine = registry.load(name, "engine").ENGINE
    return engine


def all_fixes() -> list[Fix]:
    """This loads every engine's folder, which a job should not need."""
    return [fix for name in registry.ENGINES for fix in load_engine(name).fixes]
