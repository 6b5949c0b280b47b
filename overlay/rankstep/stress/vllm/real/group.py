"""A scenario's handle on real servers, whose weights, prompts and tokens are the user's."""

from __future__ import annotations

import itertools
import random
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from rankstep.stress.vllm.group import Group
from rankstep.stress.vllm.layout import Layout
from rankstep.stress.vllm.real.access import Workload
from rankstep.stress.vllm.real.prompts import Prompt
from rankstep.stress.vllm.servers.http import HttpError, HttpServer
from rankstep.stress.vllm.servers.server import Chunk

# A server's message about a request can quote the prompt, so only these words are passed on.
_CAUSES = ("is paused", "context length", "model length", "out of vocabulary", "EngineCore")


class RealGroup(Group):
    """A group whose workers are the user's."""

    def __init__(
        self,
        servers: Sequence[HttpServer],
        layout: Layout,
        history_path: Path,
        workload: Workload,
        seed: int,
    ) -> None:
        super().__init__(servers, layout, history_path)
        self._workload = workload
        shuffled = random.Random(seed).sample(list(workload.prompts), len(workload.prompts))
        self._prompts = itertools.cycle(shuffled)

    async def update(
        self, version: int | None = None, method: str = "", ballast: int = 0, **how: Any
    ) -> bool:
        number = version or next(self.versions)
        words = self._workload.rpc or ("rankstep_all_reduce", number, self._workload.megabytes)
        return await self.call(
            "collective_rpc", lambda s: s.rpc(*map(str, words)), version=number, **how
        )

    async def rpc(self, method: str, *args: str, timeout: float | None = None, **how: Any) -> bool:
        """The scenarios' other RPCs are the CPU worker's. Here each is one more update."""
        return await self.update(**how)

    def prompt(self, topic: int, length: int) -> Prompt:
        return next(self._prompts, None) or super().prompt(topic, length)

    def note_error(self, error: Exception) -> None:
        if isinstance(error, aiohttp.ClientError):
            self.history.record("died", error=f"a server no longer answers ({error})")

    async def _follow(self, request_id: str, chunks: Any) -> None:
        await super()._follow(request_id, self._without_content(chunks))

    async def _without_content(self, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        try:
            async for tokens, reason in chunks:
                yield [0] * len(tokens), reason
        except HttpError as error:
            causes = [words for words in _CAUSES if words in str(error)]
            raise RuntimeError(" ".join([f"status {error.status}", *causes])) from None
