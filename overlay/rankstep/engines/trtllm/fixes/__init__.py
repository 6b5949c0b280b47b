"""The fixes, each after those that it needs. A later one's wrapper lies outside an earlier's."""

from rankstep.engines.trtllm.fixes.full_timing import FULL_TIMING
from rankstep.engines.trtllm.fixes.out_of_memory import NAME_OUT_OF_MEMORY
from rankstep.engines.trtllm.fixes.tuner_vote import DEFERRED_SYNC, LOCKSTEP, TUNER_VOTE
from rankstep.engines.trtllm.fixes.warmup_meetings import SAME_BATCH, WARMUP_MEETINGS
from rankstep.engines.trtllm.fixes.watchdog import WATCHDOG, WATCHDOG_ABORT

FIXES = (
    TUNER_VOTE,
    LOCKSTEP,
    FULL_TIMING,
    WARMUP_MEETINGS,
    SAME_BATCH,
    DEFERRED_SYNC,
    WATCHDOG,
    WATCHDOG_ABORT,
    NAME_OUT_OF_MEMORY,
)
