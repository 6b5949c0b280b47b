"""What the overlay applies to FlashInfer."""

from __future__ import annotations

from types import ModuleType

from rankstep.engines.flashinfer import record
from rankstep.engines.flashinfer.fixes import FIXES
from rankstep.engines.flashinfer.ledger import LEDGER
from rankstep.patching.engine import Engine
from rankstep.patching.settings import read_record_folder


def _add_instruments(module: ModuleType) -> None:
    if folder := read_record_folder():
        record.install(module, folder)


ENGINE = Engine("FlashInfer", FIXES, LEDGER, _add_instruments)
