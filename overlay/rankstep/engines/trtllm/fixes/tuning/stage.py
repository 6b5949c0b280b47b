"""The ranks of one pipeline stage, which tune together, and their roll call."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from rankstep import __version__
from rankstep.engines.trtllm.fixes.tuning.call import Call, Profile
from rankstep.engines.trtllm.fixes.tuning.deputy import DeviceDeputy, current_cache
from rankstep.engines.trtllm.fixes.tuning.mailbox import find_transport, open_mailbox
from rankstep.engines.trtllm.ledger import LEDGER
from rankstep.engines.trtllm.upstream import Entries, ModelEngine, RankMapping, Tuner
from rankstep.patching.settings import read_peer_timeout
from rankstep.tuning.peers import Peers, name_ranks
from rankstep.tuning.votes import Votes


class Stage:
    """What one rank knows of its pipeline stage's tuning so far."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.in_warm_up = False
        self.deferring = False
        votes = Votes(peers, self._settled_entries)
        self.deputy = DeviceDeputy(peers, votes, lambda: self.in_warm_up)
        self._forget()
        peers.while_waiting = lambda posts: self.deputy.votes.give_way(posts)

    def begin_warm_up(self) -> None:
        self._forget()
        self.in_warm_up = True
        self.deputy.start()

    def end_warm_up(self) -> None:
        self._forget()
        self.in_warm_up = self.deferring = False

    def _settled_entries(self) -> Entries:
        # A deferred entry is the best of only this rank's share.
        return {} if self.deferring else current_cache() or {}

    def _forget(self) -> None:
        with self.peers.lock:
            self.peers.new_epoch()
            self.deputy.votes = Votes(self.peers, self._settled_entries)
            self.deputy.unmet.clear()
        # The ops on which the ranks must end up agreeing, and whether the first rank decides.
        self.shared_ops: dict[str, bool] = {}
        self.deferred: dict[Profile, Call] = {}
        # Numbers the forwards of a general warm-up.
        self.general_forwards: Iterator[int] | None = None


ON_FORMING: list[Callable[[Peers], None]] = []
# The transport is kept so that its id stays its own.
_STAGES: dict[tuple[int, range], tuple[object, Stage | None]] = {}


def stage_of(owner: Tuner | ModelEngine, dist: object, *, call_roll: bool = True) -> Stage | None:
    """None where the ranks behave as stock."""
    mapping = getattr(owner, "mapping", None)
    if mapping is None or dist is None or mapping.tp_size == 1:
        return None
    size = mapping.tp_size * mapping.cp_size
    ranks = range(mapping.pp_rank * size, (mapping.pp_rank + 1) * size)
    transport = find_transport(dist)
    key = id(transport), ranks
    if key not in _STAGES and call_roll:
        _STAGES[key] = transport, _form_stage(mapping, ranks, transport)
    return _STAGES.get(key, (None, None))[1]


def _form_stage(mapping: RankMapping, ranks: range, transport: object) -> Stage | None:
    known = transport is not None and all(rank in ranks for rank in mapping.tp_group)
    mailbox = open_mailbox(transport, mapping.rank, ranks) if known else None
    if mailbox is None:
        objection = "this job's communicator or rank layout is unknown"
    else:
        peers = Peers(mailbox, mapping.rank, ranks)
        if not (objection := _call_roll(peers)):
            for listener in ON_FORMING:
                listener(peers)
            if not peers.any_thread:
                LEDGER.report_gap(
                    "MPI lacks MPI_THREAD_MULTIPLE, so a rank that has hit its cache and waits for "
                    "its device cannot answer a peer that has missed"
                )
            return Stage(peers)
    LEDGER.report_gap(f"the autotuner stays stock on {name_ranks(ranks)}: {objection}")
    return None


def _call_roll(peers: Peers) -> str:
    """Why the stage must stay stock, if so. Every release of rankstep has to speak this part."""
    fixes = [name for name in LEDGER.entries if LEDGER.is_wanted(name)]
    own, timeout = f"rankstep {__version__} with {', '.join(fixes)}", read_peer_timeout()
    peers.post("hello", own)
    plans = peers.wait("hello", peers.others, lambda _, seconds: seconds > timeout)
    objections = [f"rank {rank} runs {plan}" for rank, plan in plans.items() if plan != own]
    if absent := [rank for rank in peers.others if rank not in plans]:
        objections = [f"{name_ranks(absent)} gave no sign of rankstep in {timeout:g} s"]
    # A rank that came late has heard everyone, and must still learn that another gave up on it.
    peers.post("objection", "; ".join(objections[:4]))
    if not objections:
        objections = [text for text in peers.wait("objection", peers.others).values() if text][:1]
    return "; ".join(objections[:4])
