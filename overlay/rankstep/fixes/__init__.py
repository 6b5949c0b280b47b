"""Every fix, each after those that it needs."""

from rankstep.fixes.vllm.announce import ANNOUNCE
from rankstep.fixes.vllm.keep_token import KEEP_TOKEN
from rankstep.fixes.vllm.no_first_req import NO_FIRST_REQ

FIXES = (ANNOUNCE, NO_FIRST_REQ, KEEP_TOKEN)
