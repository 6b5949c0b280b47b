"""What a worker records: its phase, its collectives and its exceptions."""

from __future__ import annotations

import functools
import threading
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankstep.patching.fix import Method
from rankstep.patching.ledger import Ledger
from rankstep.recorder.activity import IN_COLLECTIVE, Frame, classify, site_of
from rankstep.recorder.collectives import CollectiveLog
from rankstep.recorder.recorder import IDLE, STARTING, Recorder

FORWARD, RPC, RAISED = "forward", "rpc", "raised"


class WorkerRecorder:
    """One worker's record, and the wrappers for the calls that its engine makes."""

    def __init__(
        self, folder: Path, identity: Mapping[str, object], ledger: Ledger, torch: Any
    ) -> None:
        self.recorder = Recorder(folder, identity, ledger, lambda _: {}, place=STARTING)
        self.log = CollectiveLog(self.recorder, torch.compiler.is_dynamo_compiling)
        self.recorder.read_facts = functools.partial(self.log.as_facts, threading.get_ident())
        # Where it is between two calls.
        self.rest = STARTING, ""

    def in_phase(self, method: Method, place: str, detail: str) -> Method:
        recorder = self.recorder

        @functools.wraps(method)
        def phase(*args: object, **kwargs: object) -> object:
            outer = recorder.place, recorder.detail
            recorder.place, recorder.detail = place, detail
            recorder.moves += 1
            try:
                result = method(*args, **kwargs)
            except Exception as error:
                self._note(error)
                raise
            finally:
                recorder.place, recorder.detail = outer if outer[1] else self.rest
                recorder.moves += 1
            recorder.steps += 1
            return result

        return phase

    def has_started(self) -> None:
        self.rest = IDLE, ""

    def _note(self, error: Exception) -> None:
        """Only its type and place: the message may quote a prompt."""
        frames = traceback.walk_tb(error.__traceback__)
        stack = [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames][::-1]
        self.recorder.note(
            RAISED,
            at_once=True,
            type=type(error).__name__[:60],
            site=site_of(stack),
            call=self.recorder.detail,
            beat=self.recorder.beat,
            in_collective=classify(stack) == IN_COLLECTIVE,
        )
