"""The released names that have moved. Their old import paths keep working through this table."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

MOVED = {
    "exposure:assess": "engines.vllm.exposure:assess",
    "exposure:assess_tuner": "engines.trtllm.exposure:assess_tuner",
    "exposure:find_trigger": "engines.vllm.exposure:find_trigger",
    "exposure:outside_installed": "engines.vllm.exposure:outside_installed",
    "exposure:plan_for_install": "engines.vllm.exposure:plan_for_install",
    "exposure:plan_for_tuner": "engines.trtllm.exposure:plan_for_tuner",
    "exposure:stock_statuses": "engines.vllm.exposure:stock_statuses",
    "hazards:HAZARDS": "engines.vllm.hazards:HAZARDS",
    "patching.ledger:LEDGER": "engines.vllm.ledger:LEDGER",
    "patching.ledger:TRTLLM_LEDGER": "engines.trtllm.ledger:LEDGER",
    "stress.checker:Checker": "stress.vllm.checker:Checker",
    "tuner_hazards:TUNER_HAZARDS": "engines.trtllm.hazards:HAZARDS",
}


def moved_from(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that names have left. It loads a name when it is asked for."""

    def find(name: str) -> Any:
        if home := MOVED.get(f"{module.removeprefix('rankstep.')}:{name}"):
            return pkgutil.resolve_name(f"rankstep.{home}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find
