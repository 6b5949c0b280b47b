"""A `vllm serve` whose control routes are on. Each call has a connection of its own."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from rankstep.stress.servers.server import Chunk


class HttpError(Exception):
    pass


class HttpServer:
    def __init__(self, url: str, ranks: range) -> None:
        self.ranks = ranks
        self._session = aiohttp.ClientSession(
            url,
            connector=aiohttp.TCPConnector(force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        self._requests: dict[str, asyncio.Task[Any]] = {}

    async def wait_until_up(self) -> None:
        while True:
            try:
                await self._send("GET", "/health")
                return
            except aiohttp.ClientConnectionError:
                await asyncio.sleep(0.1)

    async def pause(self, mode: str, clear_cache: bool) -> None:
        await self._send("POST", "/pause", params={"mode": mode, "clear_cache": str(clear_cache)})

    async def resume(self) -> None:
        await self._send("POST", "/resume")

    async def sleep(self, level: int, mode: str) -> None:
        await self._send("POST", "/sleep", params={"level": level, "mode": mode})

    async def wake_up(self, tags: list[str] | None) -> None:
        await self._send("POST", "/wake_up", params=[("tags", tag) for tag in tags or ()])

    async def is_paused(self) -> bool:
        return bool((await self._send("GET", "/is_paused"))["is_paused"])

    async def rpc(self, method: str, *args: str, timeout: float | None = None) -> Any:
        body = {"method": method, "args": args, "timeout": timeout}
        return (await self._send("POST", "/collective_rpc", json=body))["results"]

    async def abort(self, request_id: str) -> None:
        """As clients do: by hanging up."""
        if request := self._requests.get(request_id):
            request.cancel()

    async def generate(
        self, request_id: str, rank: int | None, prompt: list[int], max_tokens: int
    ) -> AsyncIterator[Chunk]:
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        choice = rank is not None and len(self.ranks) > 1
        headers = {"X-data-parallel-rank": str(self.ranks.index(rank or 0))} if choice else {}
        request = self._requests[request_id] = asyncio.create_task(
            self._send("POST", "/v1/completions", json=body, headers=headers)
        )
        await asyncio.wait([request])
        del self._requests[request_id]
        if request.cancelled():
            yield [], "abort"
        else:
            [completion] = request.result()["choices"]
            yield completion["token_ids"] or [], completion["finish_reason"]

    async def _send(self, verb: str, path: str, **content: Any) -> Any:
        async with self._session.request(verb, path, **content) as response:
            if response.status != 200:
                raise HttpError(f"{path} answered {response.status}: {await response.text()}")
            return await response.json(content_type=None)
