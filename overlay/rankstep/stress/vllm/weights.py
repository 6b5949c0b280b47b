"""The versions of the weights, in the order in which the ranks loaded them."""

from __future__ import annotations

from collections import Counter

from rankstep.stress.vllm.reference import Reference


class Weights:
    """The versions from which a token may come."""

    def __init__(self) -> None:
        # The place in that order of the newest version whose update has returned.
        self.confirmed = 0
        self._order = [0]
        self._loads: Counter[int] = Counter()

    def load(self, rank: int, version: int) -> int:
        """Note a load. Returns the version that is due, which the first rank to get here sets."""
        self._loads[rank] += 1
        if self._loads[rank] == len(self._order):
            self._order.append(version)
        return self._order[self._loads[rank]]

    def confirm(self, version: int) -> None:
        if version in (newer := self._order[self.confirmed :]):
            self.confirmed += newer.index(version)

    def count_sound(
        self, reference: Reference, prompt: list[int], tokens: list[int], oldest: int
    ) -> int:
        """How many tokens each come from one set of weights, no older than its predecessor's."""
        count = 0
        for version in self._order[oldest:]:
            if count < len(tokens):
                count += reference.count_agreeing(prompt + tokens[:count], tokens[count:], version)
        return count
