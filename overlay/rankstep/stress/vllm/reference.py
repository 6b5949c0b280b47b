"""What says which tokens a version of the weights must give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from rankstep.stress.vllm import model


class Reference(Protocol):
    """A second computation of the model that the workers run."""

    def continuation(self, context: list[int], count: int, version: int) -> list[int]: ...

    def count_agreeing(self, context: list[int], tokens: list[int], version: int) -> int:
        """How many of `tokens`, from the first on, this version gives after `context`."""


@dataclass(frozen=True)
class LightReference(Reference):
    """That of the light worker, in plain Python."""

    dp: int

    def continuation(self, context: list[int], count: int, version: int) -> list[int]:
        tokens: list[int] = []
        for _ in range(count):
            tokens.append(model.next_token(context + tokens, [version] * self.dp))
        return tokens

    def count_agreeing(self, context: list[int], tokens: list[int], version: int) -> int:
        for count, token in enumerate(tokens):
            if self.continuation(context + tokens[:count], 1, version) != [token]:
                return count
        return len(tokens)
