"""Every rank times a communicating tactic equally often.

Symptom: warm-up hangs in a MERGE op whose tactic takes about a millisecond.
Cause: a rank that measures over 1 ms skips the second timing, and its peer does not.
Later commits never shorten a MERGE timing.
"""

from __future__ import annotations

import os

from rankstep.engines.trtllm.contract import TUNER_MODULE, judge_tuner, outside
from rankstep.engines.trtllm.fixes.tuner_vote import TUNER_VOTE
from rankstep.engines.trtllm.fixes.tuning.call import current_call
from rankstep.engines.trtllm.upstream import Tuner
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap

_UPSTREAM_SWITCH = "TLLM_AUTOTUNER_DISABLE_SHORT_PROFILE"


def _never_brief(profile_single_kernel: Method) -> Method:
    def wrapper(self: Tuner, /, *args: object, **kwargs: object) -> object:
        call, before = current_call(), os.environ.get(_UPSTREAM_SWITCH)
        if call is None or call.strategy != "MERGE":
            return profile_single_kernel(self, *args, **kwargs)
        os.environ[_UPSTREAM_SWITCH] = "1"
        try:
            return profile_single_kernel(self, *args, **kwargs)
        finally:
            # Never removed, which could pull the environment from under another thread's getenv.
            os.environ[_UPSTREAM_SWITCH] = before or "0"

    return wrapper


FULL_TIMING = Fix(
    name="full-timing",
    summary="no rank cuts the timing of a MERGE tactic short",
    module=TUNER_MODULE,
    wraps=(Wrap("AutoTuner", "_profile_single_kernel", _never_brief),),
    relies_on=(),
    judge=lambda source: (
        outside(Era(until=Change.MERGE_TIMED_FULLY), source) or judge_tuner(source)
    ),
    needs=(TUNER_VOTE.name,),
)
