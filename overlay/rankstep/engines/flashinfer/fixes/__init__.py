"""The fixes."""

from rankstep.engines.flashinfer.fixes.group_vote import GROUP_VOTE

FIXES = (GROUP_VOTE,)
