"""A pause of a group that has already voted to pause opens no new vote.

Symptom: a retried or overlapping pause hangs, or runs dummy batches during the weight update.
Cause: every pause starts the rank stepping towards a vote. A second one that reaches one rank
before the first vote and another after it leaves the later rank stepping alone.
Still needed on vLLM 0.36.
"""

from __future__ import annotations

from rankstep.engines.vllm.eras import needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, by_agreement
from rankstep.engines.vllm.fixes.loop import LOOP
from rankstep.engines.vllm.fixes.queries import runs_kept_requests
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.hazards import Change, Era
from rankstep.patching.fix import Fix, Method, Wrap


def _notice_repeat(pause_scheduler: Method) -> Method:
    def wrapper(self: EngineCore, mode: str = "abort", *args: object, **kwargs: object) -> object:
        state, voted = state_of(self), self.ignore_start_dp_wave and not self.pending_pause
        repeats = voted and not runs_kept_requests(self, mode)
        state.in_repeated_pause = repeats and LOCAL_REPEAT.name in state.agreed
        try:
            return pause_scheduler(self, mode, *args, **kwargs)
        finally:
            state.in_repeated_pause = False

    return wrapper


def _without_vote_on_repeat(pause_complete: Method) -> Method:
    def wrapper(self: EngineCore) -> object:
        if state_of(self).in_repeated_pause:
            return not self.has_work()
        return pause_complete(self)

    return wrapper


LOCAL_REPEAT = by_agreement(
    Fix(
        name="local-repeat",
        summary="pausing a paused group opens no new vote",
        module=AGREE.module,
        wraps=(
            Wrap("DPEngineCoreProc", "pause_scheduler", _notice_repeat),
            Wrap("DPEngineCoreProc", "_pause_complete", _without_vote_on_repeat),
        ),
        relies_on=LOOP,
        judge=needed_in(Era(since=Change.PAUSE_BY_VOTE), LOOP),
        needs=(AGREE.name,),
    )
)
