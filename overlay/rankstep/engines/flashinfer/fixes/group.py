"""The ranks of a tuning group, from the moment when it is set until it is unset.

A rank votes where upstream would enter a collective, and so waits only where stock does. While all
ranks come to each vote, upstream does the tuning. Once one does not, the ranks are *apart*: the
group is hidden from upstream, and they pass each other their picks and their times.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from rankstep.engines.flashinfer.contract import MARKS, TUNER_MODULE
from rankstep.engines.flashinfer.fixes.call import Call, Timer, name_tactic
from rankstep.engines.flashinfer.fixes.deputy import StoreDeputy
from rankstep.engines.flashinfer.fixes.picks import FALLBACK, Pick, Picks
from rankstep.engines.flashinfer.fixes.timers import OwnTimer, PickTimer, TeamTimer
from rankstep.engines.flashinfer.hazards import Change
from rankstep.engines.flashinfer.upstream import OpRunner
from rankstep.patching.ledger import say
from rankstep.patching.settings import read_peer_timeout
from rankstep.tuning.deputy import BLOCKED, blocked_ranks
from rankstep.tuning.peers import Peers, name_ranks
from rankstep.tuning.votes import CacheReport, Vote, Votes, voters_among

_APART, _ENDED, _STOPPED, _UNANSWERED = "apart", "ended", "stopped", "unanswered"
_GROUP = "_tune_process_group"


class _Plan(NamedTuple):
    """What a voter is about to time. One that votes on another step has no tactics."""

    is_apart: bool
    # Its runner's index and its profile's, by which the later of two ranks is known.
    position: tuple[int, int]
    tactics: Sequence[int]


class _Outcome(NamedTuple):
    """A vote in which the ranks were not in step."""

    vote: Vote
    voters: dict[int, CacheReport]
    known: dict[Hashable, Pick]

    def pick_for(self, report: CacheReport) -> Pick | None:
        """What a peer has settled on, unless this voter lacks that tactic."""
        for pick in filter(None, map(self.known.get, report.looked_up)):
            tactics = (*report.plan.tactics, name_tactic(-1))
            if pick.runner != report.plan.position[0] or pick.tactic in tactics:
                return pick
        return None


class TuningGroup:
    """One rank's part in it."""

    def __init__(self, peers: Peers) -> None:
        self.calls: list[Call] = []
        # Then every call is a collective, and upstream keeps the ranks in step within it.
        self.upstream_agrees = hasattr(sys.modules[TUNER_MODULE], MARKS[Change.STEPS_AGREED])
        self._peers, self._picks, self._timeout = peers, Picks(), read_peer_timeout()
        self._votes = Votes(peers, self._picks.settled)
        self.deputy = StoreDeputy(peers, self._votes, self._picks.by_name)
        self._is_apart, self._is_voting = False, True
        self._hidden: object = None
        self.deputy.start()

    def end(self) -> None:
        """It waits for nobody, because it also runs when the warm-up has raised."""
        self.deputy.dismiss()
        with suppress(RuntimeError):
            self._peers.post(BLOCKED, True)
            self._peers.post(_ENDED, self._picks.by_name)

    @contextmanager
    def calling(self, op: str, runners: list[OpRunner]) -> Iterator[Call]:
        self.deputy.start()
        self.calls.append(call := Call(self._picks, op, runners))
        try:
            self._hide_if_apart()
            yield call
        finally:
            self.calls.pop()
            if self._hidden and not self.calls:
                vars(sys.modules[TUNER_MODULE])[_GROUP], self._hidden = self._hidden, None
            call.leave()

    def agree_on(self, step: str, call: Call) -> None:
        """Before a collective that is no timing. Ranks that are apart skip those."""
        if not (self._is_apart or self._votes.has_abstained):
            self._vote(step, call, (*call.looked_up, _APART), (-1, call.profile), ())
        elif self._is_voting:
            self._part(call)

    def agree_on_timer(self, call: Call, runner: int) -> Timer:
        if self.upstream_agrees and not self._is_apart:
            return OwnTimer()
        # Upstream would do so in the first timing, where nobody could answer for this rank.
        with suppress(RuntimeError):
            sys.modules["torch"].cuda.current_stream().synchronize()
        tactics = list(map(name_tactic, call.offered.get(id(call.runners[runner]), ())))
        outcome = self._vote("timing", call, call.looked_up, (runner, call.profile), tactics)
        if outcome is None:
            return OwnTimer()
        if pick := outcome.pick_for(outcome.voters[self._peers.rank]):
            call.falls_back = pick == FALLBACK
            return PickTimer(pick.tactic if pick.runner == runner else None)
        team = {
            rank: report.plan.tactics
            for rank, report in outcome.voters.items()
            if report.looked_up[:1] == call.looked_up[:1] and not outcome.pick_for(report)
        }
        return TeamTimer(self._peers, outcome.vote, team, self._must_stop)

    def _vote(
        self,
        step: str,
        call: Call,
        looked_up: tuple[Hashable, ...],
        position: tuple[int, int],
        tactics: Sequence[int],
    ) -> _Outcome | None:
        """None leaves the step to upstream."""
        peers = self._peers
        if not self._is_voting:
            return None
        plan = _Plan(self._is_apart or self._votes.has_abstained, position, tactics)
        own = CacheReport((), self._picks.at(call.place), looked_up, plan)
        try:
            vote = self._votes.cast((step, call.op, position), own)
            reports = self._await(vote, own)
        except RuntimeError as error:
            self._stop(f"the group's store has failed: {error}")
        if not self._is_voting:
            return None
        known: dict[Hashable, Pick] = {}
        for rank in reversed(peers.ranks):
            known |= reports[rank].entries if rank in reports else peers.heard(_ENDED)[rank]
        voters = voters_among(reports)
        # As on stock, lists of one length are timed side by side, whatever they hold.
        plans = {(r.plan.is_apart, len(r.plan.tactics)) for r in voters.values()}
        is_known = any(name in known for r in voters.values() for name in r.looked_up)
        if len(voters) == len(peers.ranks) and plans == {(False, len(tactics))} and not is_known:
            return None
        self._part(call)
        return _Outcome(vote, voters, known)

    def _await(self, vote: Vote, own: CacheReport) -> dict[int, CacheReport]:
        peers = self._peers

        def is_over(missing: list[int], seconds: float) -> bool:
            missing = [rank for rank in missing if rank not in peers.heard(_ENDED)]
            # After an abstention, upstream's collective would wait in vain.
            if seconds > self._timeout:
                self._is_apart |= any(r.lacking is None for r in peers.heard(vote).values())
            return not missing or self._must_stop(missing, seconds)

        peers.while_waiting = lambda posts: self._answer_others(vote, own, posts)
        try:
            return peers.wait(vote, peers.others, is_over)
        finally:
            peers.while_waiting = lambda _: None
            self._say_unanswered(set())

    def _answer_others(self, vote: Vote, own: CacheReport, posts: dict[int, CacheReport]) -> None:
        """A rank gives way only in a deadlock, since it may yet come to the others' op."""
        peers, votes = self._peers, self._votes
        votes.abstain_if_in(self._picks.by_name)
        self._say_unanswered(set(votes.open()))

        def is_about_to_answer(report: CacheReport) -> bool:
            is_same = own.looked_up[:1] == report.looked_up[:1] != ()
            return is_same and own.plan.position >= report.plan.position >= (0,)

        stuck = [rank for rank, others in peers.heard(_UNANSWERED).items() if vote in others]
        missing = set(peers.ranks).difference(posts, peers.heard(_ENDED))
        if missing and missing <= {*stuck, *blocked_ranks(peers)}:
            votes.give_way(posts, is_about_to_answer)

    def _say_unanswered(self, votes: set[Vote]) -> None:
        """Those that this rank cannot come to while it waits in its own."""
        if votes != self._peers.heard(_UNANSWERED).get(self._peers.rank, set()):
            self._peers.post(_UNANSWERED, votes)

    def _must_stop(self, missing: list[int], seconds: float) -> bool:
        """Only upstream's collective can meet a rank without rankstep, or notice a dead one."""
        if self._is_voting and (stopped := self._peers.heard(_STOPPED)):
            self._is_apart |= any(stopped.values())
            self._stop(f"{name_ranks(stopped)} stopped voting")
        elif self._is_voting and seconds > self._timeout:
            self._peers.post(_STOPPED, self._is_apart)
            self._stop(f"{name_ranks(missing)} did not come in {self._timeout:g} s")
        return not self._is_voting

    def _stop(self, reason: str) -> None:
        self._is_voting = False
        self._hide_if_apart()
        how, op = "alone" if self._is_apart else "as on stock", self.calls[-1].op
        say(f"FlashInfer: rank {self._peers.rank} tunes {how} from op {op} on: {reason}")

    def _part(self, call: Call) -> None:
        if not self._is_apart:
            say(
                f"FlashInfer: the ranks differ at op {call.op}, so from here rank "
                f"{self._peers.rank} shares its tactics and times without upstream's all-reduce"
            )
        self._is_apart, self._picks.by_name[_APART] = True, FALLBACK
        self._hide_if_apart()

    def _hide_if_apart(self) -> None:
        # Only during a call, because upstream's own code sets and restores the group.
        if self._is_apart and not self._hidden:
            names = vars(sys.modules[TUNER_MODULE])
            self._hidden, names[_GROUP] = names[_GROUP], None
