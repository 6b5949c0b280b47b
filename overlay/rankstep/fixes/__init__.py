"""Every fix, each after those that it needs. A later one's wrapper lies outside an earlier's."""

from rankstep.fixes.trtllm.full_timing import FULL_TIMING
from rankstep.fixes.trtllm.tuner_vote import DEFERRED_SYNC, LOCKSTEP, TUNER_VOTE
from rankstep.fixes.trtllm.warmup_meetings import SAME_BATCH, WARMUP_MEETINGS
from rankstep.fixes.trtllm.watchdog import WATCHDOG, WATCHDOG_ABORT
from rankstep.fixes.vllm.agree import AGREE
from rankstep.fixes.vllm.announce import ANNOUNCE
from rankstep.fixes.vllm.device_idle import DEVICE_IDLE
from rankstep.fixes.vllm.fast_pause import FAST_PAUSE
from rankstep.fixes.vllm.fresh_replies import FRESH_REPLIES
from rankstep.fixes.vllm.hold import HOLD
from rankstep.fixes.vllm.keep_token import KEEP_TOKEN
from rankstep.fixes.vllm.local_repeat import LOCAL_REPEAT
from rankstep.fixes.vllm.no_first_req import NO_FIRST_REQ
from rankstep.fixes.vllm.no_sleeps import NO_SLEEPS
from rankstep.fixes.vllm.report_death import REPORT_DEATH
from rankstep.fixes.vllm.resume_guard import RESUME_GUARD
from rankstep.fixes.vllm.roll_call import ROLL_CALL
from rankstep.fixes.vllm.sleep_guard import SLEEP_GUARD
from rankstep.fixes.vllm.take_turns import TAKE_TURNS
from rankstep.fixes.vllm.tickets import TICKETS

# vLLM's.
FIXES = (
    AGREE,
    ROLL_CALL,
    ANNOUNCE,
    NO_FIRST_REQ,
    KEEP_TOKEN,
    LOCAL_REPEAT,
    RESUME_GUARD,
    SLEEP_GUARD,
    DEVICE_IDLE,
    FRESH_REPLIES,
    TAKE_TURNS,
    TICKETS,
    HOLD,
    REPORT_DEATH,
    FAST_PAUSE,
    NO_SLEEPS,
)
TRTLLM_FIXES = (
    TUNER_VOTE,
    LOCKSTEP,
    FULL_TIMING,
    WARMUP_MEETINGS,
    SAME_BATCH,
    DEFERRED_SYNC,
    WATCHDOG,
    WATCHDOG_ABORT,
)
ALL_FIXES = (*FIXES, *TRTLLM_FIXES)
