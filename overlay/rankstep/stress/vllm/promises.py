"""What the control calls so far allow and forbid. Calls that overlap may act in either order."""

from __future__ import annotations

from rankstep.stress.history import Event

PAUSES = ("pause_generation", "sleep", "checkpoint_prepare")
RESUMES = ("resume_generation", "wake_up", "checkpoint_restore")


class Promises:
    """What the callers may expect at this point of a history."""

    def __init__(self) -> None:
        self.open_calls: dict[int, Event] = {}
        self.may_be_paused = False
        # The pauses under way that found the group surely paused, and so may run no forward.
        self.repeated_pauses: set[int] = set()
        self._surely_paused = False
        # A cancelled call may still act, until the cycle's last call has returned.
        self._cancelled: list[Event] = []
        self._contested: set[int] = set()

    @property
    def may_abort(self) -> bool:
        return any(call.get("mode") == "abort" for call in self._in_flight(PAUSES))

    def begin(self, call: Event) -> None:
        pauses, resumes = self._in_flight(PAUSES), self._in_flight(RESUMES)
        rivals = resumes if call["name"] in PAUSES else pauses if call["name"] in RESUMES else []
        if rivals:
            self._contested.update(c["id"] for c in (call, *rivals) if c["id"] in self.open_calls)
            self._contested.add(call["id"])
        self.open_calls[call["id"]] = call
        if call["name"] in PAUSES:
            self.may_be_paused = True
        # After keep, a wait has to run the kept requests.
        if call["name"] in RESUMES or call.get("mode") == "wait":
            self._surely_paused = False
            self.repeated_pauses.clear()
        elif call["name"] in PAUSES and self._surely_paused:
            self.repeated_pauses.add(call["id"])

    def end(self, call_id: int, *, succeeded: bool) -> Event:
        call = self.open_calls.pop(call_id)
        if succeeded and call_id not in self._contested and "server" not in call:
            if call["name"] in ("pause_generation", "sleep") and not self._in_flight(PAUSES):
                self._surely_paused = True
            elif call["name"] == "resume_generation":
                self.may_be_paused = False
        self._contested.discard(call_id)
        self.repeated_pauses.discard(call_id)
        return call

    def cancel(self, call_id: int) -> None:
        self._cancelled.append(self.end(call_id, succeeded=False))

    def end_cycle(self) -> None:
        self._cancelled.clear()

    def _in_flight(self, names: tuple[str, ...]) -> list[Event]:
        return [c for c in (*self.open_calls.values(), *self._cancelled) if c["name"] in names]
