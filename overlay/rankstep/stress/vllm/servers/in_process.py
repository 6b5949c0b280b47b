"""vLLM's `AsyncLLM`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from rankstep.stress.vllm.servers.server import Chunk


class InProcessServer:
    """A front end in the scenario's own process."""

    def __init__(self, llm: Any, ranks: range) -> None:
        self.llm = llm
        self.ranks = ranks

    async def pause(self, mode: str, clear_cache: bool) -> None:
        await self.llm.pause_generation(mode=mode, clear_cache=clear_cache)

    async def resume(self) -> None:
        await self.llm.resume_generation()

    async def sleep(self, level: int, mode: str) -> None:
        await self.llm.sleep(level, mode)

    async def wake_up(self, tags: list[str] | None) -> None:
        await self.llm.wake_up(tags)

    async def is_paused(self) -> bool:
        return bool(await self.llm.is_paused())

    async def is_healthy(self) -> bool:
        try:
            await self.llm.check_health()
        except Exception:
            return False
        return True

    async def rpc(self, method: str, *args: str, timeout: float | None = None) -> Any:
        return await self.llm.collective_rpc(method, timeout, args)

    async def abort(self, request_id: str) -> None:
        await self.llm.abort(request_id)

    async def generate(
        self, request_id: str, rank: int | None, prompt: str | list[int], max_tokens: int
    ) -> AsyncIterator[Chunk]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        async for output in self.llm.generate(
            {"prompt_token_ids": prompt}, sampling, request_id, data_parallel_rank=rank
        ):
            [completion] = output.outputs
            yield list(completion.token_ids), completion.finish_reason if output.finished else None
