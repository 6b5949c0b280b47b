"""What the overlay applies to TensorRT-LLM."""

from __future__ import annotations

from types import ModuleType

from rankstep.engines.trtllm import record
from rankstep.engines.trtllm.fixes import FIXES
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.patching.engine import Engine
from rankstep.patching.settings import read_record_folder


def _add_instruments(module: ModuleType) -> None:
    if module.__name__ in record.MODULES and (folder := read_record_folder()):
        record.install(module, folder)


ENGINE = Engine("TensorRT-LLM", FIXES, LEDGER, _add_instruments)
