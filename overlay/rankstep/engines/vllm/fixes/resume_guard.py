"""A rank that is not paused ignores a resume.

Symptom: resuming a running group hangs it, as `wake_up` followed by `resume_generation` can.
Cause: an idle rank takes any resume into a barrier, while a rank that has just begun a wave
ignores it and waits for that peer in a forward.
Not needed from vLLM 0.35 (https://github.com/vllm-project/vllm/issues/55229).
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, agreed, by_agreement
from rankstep.engines.vllm.fixes.loop import LOOP
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap


def _only_when_paused(resume_scheduler: Method) -> Method:
    def wrapper(self: EngineCore) -> object:
        # During a pause's vote, upstream's own error is the answer.
        if self.pending_pause or self.ignore_start_dp_wave or not agreed(self, RESUME_GUARD.name):
            return resume_scheduler(self)
        return None

    return wrapper


RESUME_GUARD = by_agreement(
    Fix(
        name="resume-guard",
        summary="a rank that is not paused ignores a resume",
        module=AGREE.module,
        wraps=(Wrap("DPEngineCoreProc", "resume_scheduler", _only_when_paused),),
        relies_on=LOOP,
        judge=needed_in(Era(Change.PAUSE_BY_VOTE, Change.RESUME_GUARDED), LOOP),
        needs=(AGREE.name,),
    )
)
