"""A scenario's handle on the engines: vLLM's public calls, each written to the history.

A call that fails returns False. The checker judges whether it was allowed to.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from rankstep.engines.vllm.hazards import HAZARDS
from rankstep.stress.history import Writer
from rankstep.stress.processes import is_running, new_latch, send_signal
from rankstep.stress.vllm import model
from rankstep.stress.vllm.layout import PEER_SECONDS, Layout
from rankstep.stress.vllm.model import Reference
from rankstep.stress.vllm.servers import InProcessServer, Server

_OUTCOMES = {"length": "complete", "abort": "aborted"}
# Stock 0.29-0.32 rightly takes until the coordinator's next report: 5 s, polled each second.
_DRAIN_SECONDS = 8
# Shared by the scenarios of a cluster, whose engines may remember an earlier one's requests.
_IDS = itertools.count(1)
# Its `role` and `pid`, and its `rank` and `node` where it has them.
Process = dict[str, Any]
_T = TypeVar("_T")


class Group:
    """All ranks of one deployment, as its callers see them."""

    # How long a failure may take to reach the callers, before the silence begins to count.
    failure_seconds = PEER_SECONDS

    def __init__(
        self,
        servers: Sequence[Server],
        layout: Layout,
        history_path: Path,
        processes: Sequence[Process] = (),
        reference: Reference | None = None,
    ) -> None:
        self.servers = servers
        self.reference = reference
        self.layout = layout
        self.dp = layout.dp
        self.history_path = history_path
        self.history = Writer(history_path)
        self.open_requests: dict[str, asyncio.Task[None]] = {}
        self._begun: set[str] = set()
        self.versions, self.turns = itertools.count(1), itertools.count()
        # None over HTTP, where a scenario cannot look into the front end.
        self.llm: Any = next((s.llm for s in servers if isinstance(s, InProcessServer)), None)
        self._processes = processes
        # Set to end the scenario after the cycle in hand.
        self.stopping = False
        # Set by a scenario whose fault has left the group unfit for another cycle.
        self.is_lost = False
        # The last errors of calls and requests.
        self.errors: deque[str] = deque(maxlen=256)

    async def pause(self, mode: str, *, clear_cache: bool = False, **how: Any) -> bool:
        details = {"mode": mode, "clear_cache": clear_cache, **how}
        return await self.call("pause_generation", lambda s: s.pause(mode, clear_cache), **details)

    async def update(
        self, version: int | None = None, method: str = "load_version", ballast: int = 0, **how: Any
    ) -> bool:
        number = version or next(self.versions)
        args = [str(number), "-" * ballast] if ballast else [str(number)]
        return await self.call(
            "collective_rpc", lambda s: s.rpc(method, *args), version=number, **how
        )

    async def rpc(self, method: str, *args: str, timeout: float | None = None, **how: Any) -> bool:
        return await self.call(method, lambda s: s.rpc(method, *args, timeout=timeout), **how)

    async def resume(self, **how: Any) -> bool:
        return await self.call("resume_generation", lambda s: s.resume(), **how)

    async def sleep(self, mode: str = "abort", level: int = 1, **how: Any) -> bool:
        return await self.call("sleep", lambda s: s.sleep(level, mode), mode=mode, **how)

    async def wake_up(self, tag: str | None = None, **how: Any) -> bool:
        tags = [tag] if tag else None
        # From 0.36 `AsyncLLM` gives an answer, which a `Server` does not pass on.
        return await self.call("wake_up", lambda s: (self.llm or s).wake_up(tags), tag=tag, **how)

    async def abort(self, request_id: str) -> bool:
        return await self.call("abort", lambda s: s.abort(request_id), request=request_id)

    async def wait_for_drain(self) -> None:
        if self.llm:
            draining = self.llm.wait_for_requests_to_drain(_DRAIN_SECONDS)
            name = "wait_for_requests_to_drain"
            await self.call(name, lambda _: self.in_time(draining, 2 * _DRAIN_SECONDS))

    async def call(
        self, name: str, action: Callable[[Server], Awaitable[Any]], **details: Any
    ) -> bool:
        """Call all servers at once, or only `server`. An error may contain `may_fail_with`.

        The history keeps the answer of a call that has a `label`.
        """
        call_id = next(_IDS)
        servers = [self.servers[details["server"]]] if "server" in details else self.servers
        self.history.record("call", id=call_id, name=name, **details)
        ending: dict[str, object] = {}
        try:
            calls = list(map(action, servers))
            answer = repr(await (asyncio.gather(*calls) if calls[1:] else calls[0]))
        except asyncio.CancelledError:
            self.history.record("cancel", id=call_id)
            raise
        except Exception as error:
            self.note_error(error)
            self.errors.append(repr(error))
            ending["error"], answer = repr(error), f"raises {error!r}"
        if "label" in details:
            ending |= {"label": details["label"], "answer": answer}
        self.history.record("return", id=call_id, **ending)
        return "error" not in ending

    def submit(
        self,
        rank: int | None,
        *,
        topic: int = 0,
        prompt_length: int = 20,
        max_tokens: int = 8,
        closing: bool = False,
        may_fail: bool = False,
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
            may_fail=may_fail,
        )
        [server] = [
            s for s in self.servers if (topic % self.dp if rank is None else rank) in s.ranks
        ]
        prompt = self.prompt(topic, prompt_length)
        chunks = server.generate(request_id, rank, prompt, max_tokens)
        following = self._follow(request_id, prompt, chunks)
        self.open_requests[request_id] = asyncio.create_task(following)
        return request_id

    def prompt(self, topic: int, length: int) -> str | list[int]:
        return model.prompt(topic, length)

    def note_error(self, error: Exception) -> None:
        """Hears of each error of a call or a request, before the history does."""

    async def drain(self) -> None:
        while self.open_requests:
            await asyncio.gather(*self.open_requests.values())

    async def settle(self) -> None:
        """Wait until no request is open and the front end has heard that the wave is over."""
        await self.drain()
        if self.llm:
            await eventually(self.believed_idle)
        else:
            await self.silence()

    async def silence(self) -> None:
        """Wait until the workers have stopped stepping."""
        size = -1
        while size != (size := self.history_path.stat().st_size):
            await asyncio.sleep(0.1)

    def peers_of(self, rank: int) -> list[int]:
        return [peer for peer in range(self.dp) if peer != rank]

    def processes(self, role: str, rank: int | None = None) -> list[Process]:
        return [p for p in self._processes if (p["role"], p.get("rank")) == (role, rank)]

    def node_of(self, rank: int) -> list[Process]:
        """The processes of the `vllm serve` that has this rank."""
        # Listing the scenarios must need no extra.
        import psutil

        server = psutil.Process(psutil.Process(self.processes("engine", rank)[0]["pid"]).ppid())
        family = {each.pid for each in (server, *server.children(recursive=True))}
        return [process for process in self._processes if process["pid"] in family]

    def is_running(self, process: Process) -> bool:
        return is_running(process["pid"])

    def cures(self, hazard: str) -> bool:
        """Whether the overlay has a fix for this hazard in force."""
        [fixes] = [set(each.fixes) for each in HAZARDS if each.id == hazard]
        return any(fixes.intersection(each.get("in_force", ())) for each in self._processes)

    def signal(self, process: Process, number: int) -> None:
        send_signal(process["pid"], number)

    def new_latch(self) -> Path:
        return new_latch(Path.cwd())

    async def check_tokens(self, *, last: bool) -> None:
        """Between cycles, for a group whose tokens do not enter the history."""

    def believed_idle(self) -> bool:
        return not self.llm.engine_core.dp_engines_running()

    def was_sent(self, request_id: str) -> bool:
        # vLLM adds a suffix to the id, and notes it here as it sends the request.
        sent = self.llm.output_processor.request_states
        return any(name.partition("-")[0] == request_id for name in sent)

    def begun(self, request_id: str) -> bool:
        """Whether it is open, and has had a token."""
        return request_id in self._begun

    def unanswered_calls(self) -> int:
        return sum(not answer.done() for answer in self.llm.engine_core.utility_results.values())

    def ask(self, rank: int, method: str, *args: Any) -> asyncio.Future[Any]:
        """Call one engine. It answers after every message that it was sent before."""
        client = self.llm.engine_core
        engine = client.core_engines[rank]
        return asyncio.create_task(client._call_utility_async(method, *args, engine=engine))

    async def in_time(self, awaitable: Awaitable[_T], seconds: float) -> _T:
        """For what has a time limit of its own. Only a longer silence is a hang."""
        task, deadline = asyncio.ensure_future(awaitable), time.monotonic() + seconds
        while not (await asyncio.wait([task], timeout=1))[0] and time.monotonic() < deadline:
            self.history.record("waiting")
        return await task

    async def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Like `eventually`, for longer than the silence that counts as a hang."""
        return await self.in_time(eventually(condition, seconds), seconds)

    def reached(self, race: str) -> None:
        self.history.record("race", name=race)

    def expect(self, condition: object, otherwise: str) -> None:
        if not condition:
            self.history.record("violation", message=otherwise)

    async def _follow(self, request_id: str, prompt: str | list[int], chunks: Any) -> None:
        tokens: list[int] = []
        try:
            async for new_tokens, reason in chunks:
                tokens += new_tokens
                self._begun.add(request_id)
                if reason:
                    outcome = _OUTCOMES.get(reason, f"finish reason {reason}")
                    self.history.record("finish", id=request_id, outcome=outcome, tokens=tokens)
        except Exception as error:
            self.note_error(error)
            # From 0.33 a paused engine turns requests away, with an error that says so.
            outcome = "rejected" if "is paused" in str(error) else "failed"
            cause = repr(error.__cause__ or error)
            self.errors.extend([cause] * (outcome == "failed"))
            self.history.record(
                "finish", id=request_id, outcome=outcome, tokens=tokens, error=cause
            )
        finally:
            self._begun.discard(request_id)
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
