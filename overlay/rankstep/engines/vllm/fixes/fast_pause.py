"""A wave ends as soon as every rank has stopped scheduling, not at its next regular vote.

Symptom: a pause takes up to 32 dummy batches, during which all GPUs wait.
Cause: the ranks learn of each other's pause only in an all-reduce every 16 or 32 steps.
Here they agree in the store to hold upstream's own all-reduce early. Opt-in: no GPU has run it.
"""

from __future__ import annotations

from collections.abc import Callable

from rankstep.engines.vllm.eras import DP_ENGINE, ENGINE_MODULE, needed_in
from rankstep.engines.vllm.fixes.agree import AGREE, by_agreement
from rankstep.engines.vllm.fixes.announce import ANNOUNCE
from rankstep.engines.vllm.fixes.loop import IDLE_CALLBACKS, LOOP
from rankstep.engines.vllm.fixes.turns.brief_wait import (
    BUSY_SECONDS,
    IDLE_SECONDS,
    STEPS_WITH_A_WAIT,
)
from rankstep.engines.vllm.fixes.turns.vote_choice import VoteChoice
from rankstep.engines.vllm.state import state_of
from rankstep.engines.vllm.upstream import EngineCore
from rankstep.hazards import Era
from rankstep.patching.fix import Fix, Method, Wrap
from rankstep.patching.reliance import ALL, Order

_RELIED_ON = (
    *LOOP,
    IDLE_CALLBACKS,
    Order(
        f"{DP_ENGINE}._process_engine_step", "a step says whether it ran", "step_fn() return", ALL
    ),
    Order(
        f"{DP_ENGINE}._has_global_unfinished_reqs",
        "the ranks vote at each multiple of a known number of steps",
        "step_counter dp_sync_interval 0 1 32 return",
    ),
)
_FIXED_INTERVAL = 32


class EarlyVote:
    """One rank's part in ending a wave before its next regular vote."""

    def __init__(self, engine: EngineCore) -> None:
        self._engine = engine
        # Over all waves. The regular votes keep it equal on all ranks.
        self._step = 0
        self._posts_in_a_row = 0
        self._choice: VoteChoice | None = None
        self._to_clear: list[VoteChoice] = []
        # From 0.36 one step can take several calls, of which only the first runs a forward.
        self.has_run_forward = False

    def skips_dummy_batch(self) -> bool:
        engine = self._engine
        if self.has_run_forward or engine.scheduler.has_unfinished_requests():
            return False
        pauses_idle = not engine.step_counter and getattr(engine, "pending_pause", False)
        grace = IDLE_SECONDS if pauses_idle else BUSY_SECONDS
        grace *= self._posts_in_a_row < STEPS_WITH_A_WAIT
        self._choice = VoteChoice(engine.dp_store, engine.dp_group.size(), self._step, grace)
        if self._choice.opened_here:
            self._to_clear.append(self._choice)
        return self._choice.skips_forward

    def end_step(self, upstream: Callable[[], bool]) -> bool:
        engine, choice, self._choice = self._engine, self._choice, None
        self._step += 1
        self.has_run_forward = False
        if early := choice is not None and choice.votes():
            # Upstream adds one, and votes at any multiple of its interval.
            steps, engine.step_counter = engine.step_counter, -1
            goes_on = upstream()
            engine.step_counter = steps + 1
        else:
            goes_on = upstream()
        self._posts_in_a_row = self._posts_in_a_row + 1 if goes_on and choice else 0
        if self._to_clear and (early or not goes_on or self._has_just_voted()):
            spent, self._to_clear = self._to_clear, []
            if goes_on:
                _clear(spent)
            else:
                # Upstream takes these from the end, so the pause is answered first.
                engine._idle_state_callbacks.insert(0, lambda _: _clear(spent))
        return goes_on

    def _has_just_voted(self) -> bool:
        interval: int = getattr(self._engine, "dp_sync_interval", _FIXED_INTERVAL)
        return bool(self._engine.step_counter % interval == 0)


def _clear(choices: list[VoteChoice]) -> None:
    for choice in choices:
        choice.clear()


def _early_vote_of(engine: EngineCore) -> EarlyVote | None:
    state = state_of(engine)
    if state.early_vote is None and FAST_PAUSE.name in state.agreed:
        state.early_vote = EarlyVote(engine)
    return state.early_vote


def _post_before_dummy_batch(process_engine_step: Method) -> Method:
    def wrapper(self: EngineCore) -> object:
        executed = process_engine_step(self)
        if not (early_vote := state_of(self).early_vote or _early_vote_of(self)):
            return executed
        early_vote.has_run_forward |= bool(executed)
        if executed or not self.engines_running or self.scheduler.pause_state.name == "UNPAUSED":
            return executed
        # The loop runs no dummy batch after a step that says it has executed.
        return early_vote.skips_dummy_batch()

    return wrapper


def _vote_if_chosen(has_global_unfinished_reqs: Method) -> Method:
    def wrapper(self: EngineCore, local_unfinished: bool) -> object:
        # Every step comes here, so the usual case takes one call.
        if early_vote := state_of(self).early_vote or _early_vote_of(self):
            return early_vote.end_step(lambda: has_global_unfinished_reqs(self, local_unfinished))
        return has_global_unfinished_reqs(self, local_unfinished)

    return wrapper


FAST_PAUSE = by_agreement(
    Fix(
        name="fast-pause",
        summary="a wave ends as soon as every rank has stopped scheduling",
        module=ENGINE_MODULE,
        wraps=(
            Wrap("DPEngineCoreProc", "_process_engine_step", _post_before_dummy_batch),
            Wrap("DPEngineCoreProc", "_has_global_unfinished_reqs", _vote_if_chosen),
        ),
        relies_on=_RELIED_ON,
        judge=needed_in(Era(), _RELIED_ON),
        needs=(AGREE.name, ANNOUNCE.name),
        opt_in=True,
    )
)
