"""What a scenario needs of a vLLM front end."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any, Protocol

# Some of a request's tokens, and with the last of them the reason why it finished.
Chunk = tuple[list[int], str | None]


class Server(Protocol):
    """A front end, however it is reached."""

    ranks: range

    async def pause(self, mode: str, clear_cache: bool) -> None: ...

    async def resume(self) -> None: ...

    async def sleep(self, level: int, mode: str) -> None: ...

    async def wake_up(self, tags: list[str] | None) -> None: ...

    async def is_paused(self) -> bool: ...

    async def is_healthy(self) -> bool: ...

    async def rpc(self, method: str, *args: str, timeout: float | None = None) -> Any: ...

    async def abort(self, request_id: str) -> None: ...

    def generate(
        self, request_id: str, rank: int | None, prompt: str | list[int], max_tokens: int
    ) -> AsyncIterator[Chunk]: ...
