"""What a front end has heard from its engines' lookouts."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from rankstep.engines.vllm.fixes.failures.board import HALTED, LOST_PEER

# The id of a call that no front end makes. The lookouts answer it again and again.
NEWS_CALL = -0x72616E6B


class News:
    """Stands in the table of waiting calls, where upstream hands it each answer."""

    def __init__(self, table: dict[int, Any]) -> None:
        self._table = table
        # By the rank that has told of it: the trouble's kind and its text.
        self._troubles: dict[int, tuple[str, str]] = {}
        self.listeners: dict[str, Callable[[], None]] = {}
        table[NEWS_CALL] = self

    def done(self) -> bool:
        return True

    def set_result(self, news: list[Any]) -> None:
        self._table[NEWS_CALL] = self
        rank, kind, text = news
        if kind:
            self._troubles[rank] = kind, text
            for listener in self.listeners.values():
                listener()
        else:
            self._troubles.pop(rank, None)

    def trouble(self, *, for_calls: bool = False) -> str:
        """A halted group still takes calls, since one of them can mend it."""
        texts = [t for kind, t in self._troubles.values() if not (for_calls and kind == HALTED)]
        return min(texts, key=lambda text: bool(LOST_PEER.search(text)), default="")

    def waiting_calls(self) -> list[asyncio.Future[object]]:
        return [answer for answer in self._table.values() if not answer.done()]
