"""Only keeps a released import path."""

from rankstep.patching.engine import all_fixes, load_engine

FIXES = load_engine("vllm").fixes
TRTLLM_FIXES = load_engine("trtllm").fixes
ALL_FIXES = tuple(all_fixes())
