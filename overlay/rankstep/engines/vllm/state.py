"""All that rankstep remembers about one of vLLM's objects, in its attribute `_rankstep`.

It is never put on a class, which Ray would pickle.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable
    from enum import Enum

    from rankstep.engines.vllm.fixes.failures.lookout import Lookout
    from rankstep.engines.vllm.fixes.failures.news import News
    from rankstep.engines.vllm.fixes.fast_pause import EarlyVote
    from rankstep.engines.vllm.fixes.roll_call import RollCall
    from rankstep.engines.vllm.fixes.turns.sequencer import Sequencer
    from rankstep.engines.vllm.upstream import CoreClient, EngineCore, Payload
    from rankstep.patching.rivals import Rival


@dataclass(slots=True)
class EngineState:
    """What the fixes keep for one rank."""

    # The fixes that it was started with. None if another patch has hidden our `__init__`.
    plan: str | None = None
    # Those of them that can run beside other projects' patches, once that is known.
    offer: list[str] | None = None
    # The patches that give way to them.
    overruled: list[Rival] = field(default_factory=list)
    # Those that are in force, because all ranks have offered them.
    agreed: frozenset[str] = frozenset()
    checked_front_ends: set[int] = field(default_factory=set)
    # Those of them that run the same fixes, and so expect news of failures.
    listening_front_ends: set[int] = field(default_factory=set)
    # The wave and step at which it last waited for the device.
    device_idle_at: tuple[int, int] = (0, 0)
    # Only while it handles a pause of a group that is paused already.
    in_repeated_pause: bool = False
    # A START_DP_WAVE that waits for the wake-up.
    kept_start: tuple[Enum, Payload] | None = None
    sequencer: Sequencer | None = None
    early_vote: EarlyVote | None = None
    lookout: Lookout | None = None
    # The ticket of the RPC that is running, and the error of the last one.
    ticket: str = ""
    rpc_error: str = ""
    # For a rank that ends without upstream's shutdown.
    on_exit: Callable[[], None] = lambda: None


@dataclass(slots=True)
class ClientState:
    """What the fixes keep for one front end. Nothing in it may keep the client alive."""

    roll: RollCall
    news: News
    # One for each drain that waits for the engines to be idle.
    drains: set[asyncio.Event] = field(default_factory=set)


@dataclass(slots=True)
class WorkerState:
    """What a benchmark keeps on one worker."""

    # When each forward returned, and whether it was a dummy batch.
    forward_ends: deque[tuple[float, bool]]


def state_of(engine: EngineCore) -> EngineState:
    """Made on first use, since another patch can hide any one wrapper."""
    try:
        return engine._rankstep
    except AttributeError:
        engine._rankstep = EngineState()
        return engine._rankstep


def client_state_of(client: CoreClient) -> ClientState | None:
    """None for a client that stays stock."""
    return getattr(client, "_rankstep", None)
