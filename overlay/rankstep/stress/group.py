"""A scenario's handle on the engines: vLLM's public calls, each written to the history."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rankstep.stress import model
from rankstep.stress.history import Writer

_OUTCOMES = {"length": "complete", "abort": "aborted"}
# Stock 0.29-0.32 rightly takes until the coordinator's next report: 5 s, polled each second.
_DRAIN_SECONDS = 8
# Shared by the scenarios of a cluster, whose engines may remember an earlier one's requests.
_IDS = itertools.count(1)


class Group:
    def __init__(self, llm: Any, dp: int, history_path: Path) -> None:
        self.llm = llm
        self.dp = dp
        self.history_path = history_path
        self.history = Writer(history_path)
        self.open_requests: dict[str, asyncio.Task[None]] = {}
        self._versions = itertools.count(1)

    async def pause(self, mode: str, *, clear_cache: bool = False) -> None:
        with self._call("pause_generation", mode=mode, clear_cache=clear_cache):
            await self.llm.pause_generation(mode=mode, clear_cache=clear_cache)

    async def update(self) -> None:
        version = next(self._versions)
        with self._call("collective_rpc", version=version):
            await self.llm.collective_rpc("load_version", args=(version,))

    async def resume(self) -> None:
        with self._call("resume_generation"):
            await self.llm.resume_generation()

    async def sleep(self) -> None:
        with self._call("sleep", mode="abort"):
            await self.llm.sleep(level=1)

    async def wake_up(self, tag: str) -> None:
        with self._call("wake_up", tag=tag):
            await self.llm.wake_up([tag])

    async def wait_for_drain(self) -> None:
        with self._call("wait_for_requests_to_drain"):
            waiting = asyncio.create_task(self.llm.wait_for_requests_to_drain(_DRAIN_SECONDS))
            # This call has its own time limit, so its silence is not a hang.
            while not await eventually(waiting.done):
                self.history.record("waiting")
            await waiting

    async def abort(self, request_id: str) -> None:
        with self._call("abort", request=request_id):
            await self.llm.abort(request_id)

    def submit(
        self,
        rank: int | None,
        *,
        topic: int = 0,
        prompt_length: int = 20,
        max_tokens: int = 8,
        closing: bool = False,
    ) -> str:
        """Start a request, on `rank` or wherever vLLM's balancer puts it, and return its id."""
        request_id = f"r{next(_IDS)}"
        self.history.record(
            "request",
            id=request_id,
            rank=rank,
            topic=topic,
            prompt_length=prompt_length,
            max_tokens=max_tokens,
            closing=closing,
        )
        prompt = model.prompt(topic, prompt_length)
        task = asyncio.create_task(self._generate(request_id, rank, prompt, max_tokens))
        self.open_requests[request_id] = task
        return request_id

    async def drain(self) -> None:
        while self.open_requests:
            await asyncio.gather(*self.open_requests.values())

    async def settle(self) -> None:
        """Wait until no request is open and the front end has heard that the wave is over."""
        await self.drain()
        await eventually(self.believed_idle)

    def peers_of(self, rank: int) -> list[int]:
        return [peer for peer in range(self.dp) if peer != rank]

    def believed_idle(self) -> bool:
        return not self.llm.engine_core.dp_engines_running()

    def was_sent(self, request_id: str) -> bool:
        # vLLM adds a suffix to the id, and notes it here as it sends the request.
        sent = self.llm.engine_core.reqs_in_flight
        return any(name.partition("-")[0] == request_id for name in sent)

    def ask(self, rank: int, method: str, *args: Any) -> asyncio.Future[Any]:
        """Call one engine. It answers after every message that it was sent before."""
        client = self.llm.engine_core
        engine = client.core_engines[rank]
        return asyncio.create_task(client._call_utility_async(method, *args, engine=engine))

    def reached(self, race: str) -> None:
        self.history.record("race", name=race)

    @contextmanager
    def _call(self, name: str, **details: Any) -> Iterator[None]:
        call_id = next(_IDS)
        self.history.record("call", id=call_id, name=name, **details)
        try:
            yield
        except Exception as error:
            self.history.record("return", id=call_id, error=repr(error))
            raise
        self.history.record("return", id=call_id)

    async def _generate(
        self, request_id: str, rank: int | None, prompt: list[int], max_tokens: int
    ) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        tokens: list[int] = []
        try:
            async for output in self.llm.generate(
                {"prompt_token_ids": prompt}, sampling, request_id, data_parallel_rank=rank
            ):
                tokens += output.outputs[0].token_ids
                if output.finished:
                    reason = output.outputs[0].finish_reason
                    outcome = _OUTCOMES.get(reason, f"finish reason {reason}")
                    self.history.record("finish", id=request_id, outcome=outcome, tokens=tokens)
        except Exception as error:
            # From 0.33 a paused engine turns requests away, with an error that says so.
            outcome = "rejected" if "is paused" in str(error) else "failed"
            cause = repr(error.__cause__ or error)
            self.history.record(
                "finish", id=request_id, outcome=outcome, tokens=tokens, error=cause
            )
        finally:
            del self.open_requests[request_id]


async def eventually(condition: Callable[[], object], seconds: float = 2.0) -> bool:
    """Whether `condition` comes true in time. The limit stays below that for a hang."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not condition():
        if loop.time() > deadline:
            return False
        await asyncio.sleep(0.002)
    return True
