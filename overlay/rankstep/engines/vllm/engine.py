"""What the overlay applies to vLLM."""

from __future__ import annotations

from types import ModuleType

from rankstep.engines.vllm import record, worker_calls, worker_record
from rankstep.engines.vllm.fixes import FIXES
from rankstep.engines.vllm.ledger import LEDGER
from rankstep.engines.vllm.subject import describe_install
from rankstep.patching.engine import Engine
from rankstep.patching.settings import read_record_folder


def _add_instruments(module: ModuleType) -> None:
    if module.__name__ == worker_calls.MODULE:
        worker_calls.install(module)
    for recording in (record, worker_record):
        if module.__name__ == recording.MODULE and (folder := read_record_folder()):
            recording.install(module, folder)


ENGINE = Engine("vLLM", FIXES, LEDGER, _add_instruments, describe_install)
