"""The fixes, each after those that it needs. A later one's wrapper lies outside an earlier's."""

from rankstep.engines.vllm.fixes.agree import AGREE
from rankstep.engines.vllm.fixes.announce import ANNOUNCE
from rankstep.engines.vllm.fixes.device_idle import DEVICE_IDLE
from rankstep.engines.vllm.fixes.end_on_hang import END_ON_HANG
from rankstep.engines.vllm.fixes.fail_requests import FAIL_REQUESTS
from rankstep.engines.vllm.fixes.fast_pause import FAST_PAUSE
from rankstep.engines.vllm.fixes.fresh_replies import FRESH_REPLIES
from rankstep.engines.vllm.fixes.hold import HOLD
from rankstep.engines.vllm.fixes.keep_token import KEEP_TOKEN
from rankstep.engines.vllm.fixes.local_repeat import LOCAL_REPEAT
from rankstep.engines.vllm.fixes.name_failures import NAME_FAILURES
from rankstep.engines.vllm.fixes.no_first_req import NO_FIRST_REQ
from rankstep.engines.vllm.fixes.no_sleeps import NO_SLEEPS
from rankstep.engines.vllm.fixes.pad_dummy import PAD_DUMMY
from rankstep.engines.vllm.fixes.report_death import REPORT_DEATH
from rankstep.engines.vllm.fixes.resume_guard import RESUME_GUARD
from rankstep.engines.vllm.fixes.roll_call import ROLL_CALL
from rankstep.engines.vllm.fixes.share_failures import SHARE_FAILURES
from rankstep.engines.vllm.fixes.sleep_guard import SLEEP_GUARD
from rankstep.engines.vllm.fixes.take_turns import TAKE_TURNS
from rankstep.engines.vllm.fixes.tickets import TICKETS
from rankstep.engines.vllm.fixes.whole_updates import WHOLE_UPDATES

FIXES = (
    AGREE,
    ROLL_CALL,
    ANNOUNCE,
    NO_FIRST_REQ,
    KEEP_TOKEN,
    PAD_DUMMY,
    LOCAL_REPEAT,
    RESUME_GUARD,
    SLEEP_GUARD,
    DEVICE_IDLE,
    FRESH_REPLIES,
    TAKE_TURNS,
    TICKETS,
    HOLD,
    REPORT_DEATH,
    SHARE_FAILURES,
    NAME_FAILURES,
    FAIL_REQUESTS,
    WHOLE_UPDATES,
    FAST_PAUSE,
    NO_SLEEPS,
    END_ON_HANG,
)
