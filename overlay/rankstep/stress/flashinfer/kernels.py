"""Lets the installed autotuner time runners on a CPU. Its own file stays as it is."""

from __future__ import annotations

import importlib
import os
import time
from pathlib import Path

from rankstep.engines.flashinfer.contract import TUNER_MODULE
from rankstep.stress.tuning import device


def import_without_gpu(scratch: Path) -> None:
    os.environ |= {
        "CUDA_VISIBLE_DEVICES": "",
        "FLASHINFER_AUTOTUNE_TIMER": "cuda_event",
        "FLASHINFER_WORKSPACE_BASE": str(scratch),
        "TQDM_DISABLE": "1",
    }
    names = vars(importlib.import_module(TUNER_MODULE))
    device.replace_cuda()
    names["get_trtllm_utils_module"] = lambda: None
    set_delays(False)


def set_delays(in_real_time: bool) -> None:
    """Upstream holds the device for some milliseconds before each timing."""
    names = vars(importlib.import_module(TUNER_MODULE))
    names["delay_kernel"] = lambda microseconds: time.sleep(microseconds / 1e6 * in_real_time)
