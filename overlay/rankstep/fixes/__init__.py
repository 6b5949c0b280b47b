"""Every fix, each after those that it needs."""

from rankstep.fixes.vllm.agree import AGREE
from rankstep.fixes.vllm.announce import ANNOUNCE
from rankstep.fixes.vllm.keep_token import KEEP_TOKEN
from rankstep.fixes.vllm.local_repeat import LOCAL_REPEAT
from rankstep.fixes.vllm.no_first_req import NO_FIRST_REQ
from rankstep.fixes.vllm.resume_guard import RESUME_GUARD

FIXES = (ANNOUNCE, NO_FIRST_REQ, KEEP_TOKEN, AGREE, LOCAL_REPEAT, RESUME_GUARD)
