"""Whether the weights are whole, going by how vLLM's own update calls have ended on each rank."""

from __future__ import annotations

import re
from collections.abc import Mapping

STARTS = ("start_weight_update", "start_draft_weight_update")
_RECEIVE, _FINISH, _RELOAD = "update_weights", "finish_weight_update", "reload_weights"
STAGES = (*STARTS, _RECEIVE, _FINISH, _RELOAD)
# Upstream's own checks, which come before any weight is touched.
_REFUSED = re.compile(
    "eight transfer not (configured|initialized)|Invalid update_info|must be called before"
)


class WeightUpdate:
    """All ranks that are given the same outcomes come to the same state."""

    def __init__(self) -> None:
        self.is_open = False
        # Whether all ranks have this state. A server of its own knows only its own ranks'.
        self.is_common = False
        # What has spoilt the weights: a summary, and the error.
        self.failure: tuple[str, str] | None = None

    @property
    def bars_forwards(self) -> bool:
        return self.is_common and (self.is_open or bool(self.failure))

    def follow(self, method: str, errors: Mapping[int, str]) -> None:
        """`errors` has each rank that ran the call, and is empty for those where it went well."""
        failed = [(rank, error) for rank, error in errors.items() if error]
        if not failed:
            self._follow_success(method)
        elif len(failed) < len(errors) or self._has_touched_weights(method, failed[0][1]):
            rank, error = failed[0]
            self.is_open |= method in STARTS
            self.failure = self.failure or (f"{method} has raised on rank {rank}", error)

    def _follow_success(self, method: str) -> None:
        if method in STARTS:
            self.is_open, self.failure = True, None
        elif method == _FINISH:
            self.is_open = False
        # Up to 0.20 an update is one call.
        elif not self.is_open:
            self.failure = None

    def _has_touched_weights(self, method: str, error: str) -> bool:
        """For a call that has failed on every rank."""
        if method == _RECEIVE:
            return self.is_open or not _REFUSED.search(error)
        return method == _FINISH and self.is_open
