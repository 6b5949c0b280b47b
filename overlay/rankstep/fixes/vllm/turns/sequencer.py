"""A rank's queue of control calls."""

from __future__ import annotations

import itertools
from typing import Any

from rankstep.fixes.vllm.turns.calls import Call, Kind, kind_of
from rankstep.fixes.vllm.turns.rank import TICK, Overtaken, Rank, Waiting
from rankstep.fixes.vllm.turns.steps import take_turn
from rankstep.patching.ledger import say

_QUESTIONS = ("is_scheduler_paused", "is_sleeping", "is_inference_ready", "check_health_generate")
_ALL_MEMORY = ("weights", "kv_cache")


class Sequencer:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._arrivals = itertools.count()
        self._queue: list[Call] = []
        self._turn: tuple[Call, Waiting[None]] | None = None
        rank.is_overtaken = self._is_overtaken

    def receive(self, request: Any) -> None:
        front_end, call_id, name, args = request
        if kind_of(name):
            method, _, ticket = name.partition("@")
            self._queue.append(Call(front_end, call_id, method, args, ticket, next(self._arrivals)))
            self._queue.sort(key=lambda call: call.order)
            self._advance()
        elif name == TICK:
            self._advance()
        elif name in _QUESTIONS and self._turn:
            paused, asleep = self._state_after_queue(self._turn[0])
            answers = {
                "is_scheduler_paused": lambda: paused,
                "is_sleeping": lambda: paused or asleep,
            }
            with self._rank.overriding(**answers):
                self._rank.upstream(request)
        else:
            self._rank.upstream(request)

    def _advance(self) -> None:
        while self._turn or self._queue:
            if self._turn is None:
                call = self._queue.pop(0)
                self._turn = call, take_turn(self._rank, call)
            call, steps = self._turn
            try:
                next(steps)
                return
            except StopIteration:
                pass
            except Overtaken:
                self._queue = sorted([*self._queue, call], key=lambda call: call.order)
            except Exception as error:
                say(f"{call.method} failed on rank {self._rank.engine.dp_rank}: {error}")
                self._rank.refuse(call, error)
            self._turn = None

    def _is_overtaken(self) -> bool:
        return bool(self._turn and self._queue and self._queue[0].order < self._turn[0].order)

    def _state_after_queue(self, current: Call) -> tuple[bool, bool]:
        """As on stock, an answer reflects every call sent before it. So all ranks give the same."""
        engine = self._rank.engine
        paused = engine.is_scheduler_paused() and not self._rank.held
        released = set(engine.model_executor.sleeping_tags)
        for call in (current, *self._queue):
            paused |= call.pauses
            if call.releases_memory:
                released = set(_ALL_MEMORY)
            elif call.kind is Kind.WAKE:
                tags = call.argument(0, None)
                released = {tag for tag in released if isinstance(tags, list) and tag not in tags}
            if call.kind in (Kind.RESUME, Kind.WAKE) and not released:
                paused = False
        return paused, bool(released)
