"""The vLLM plugins of other projects that a job started by this Python would load."""

from __future__ import annotations

import os
from importlib.metadata import EntryPoint, entry_points

GENERAL, PLATFORM = "vllm.general_plugins", "vllm.platform_plugins"


def is_allowed(name: str) -> bool:
    return name in os.environ.get("VLLM_PLUGINS", name).split(",")


def find_plugins(group: str) -> list[EntryPoint]:
    return [
        entry
        for entry in entry_points(group=group)
        if is_allowed(entry.name) and entry.module.partition(".")[0] not in ("vllm", "rankstep")
    ]
