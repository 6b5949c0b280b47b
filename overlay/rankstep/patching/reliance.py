"""The three ways in which a fix says what it needs of upstream's code.

Each gives an outline: a few lines that hold only what is needed. Its fingerprint is the shape.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from dataclasses import dataclass

from rankstep.patching.outline import look_up, outline_of, word_for
from rankstep.patching.shapes import Function, Source, fingerprint_of

ALL = -1


@dataclass(frozen=True)
class Reliance:
    """One thing that a fix needs of a function or a class."""

    # A method is looked up as Python would, through the parents that are in its file.
    function: str
    what: str
    # `name()` is a call, `name=` an assignment to an attribute, and `name` any other use of it.
    words: str

    @property
    def key(self) -> str:
        return f"{self.function}: {self.what}"

    def shape(self, source: Source) -> str:
        if self not in source.shapes:
            source.shapes[self] = fingerprint_of(self.outline(source))
        return source.shapes[self]

    def outline(self, source: Source) -> list[str]:
        raise NotImplementedError

    def _count(self, source: Source, but_for: str = "") -> dict[str, int]:
        members = [node for each in source.lineage(self.function) for node in each.body]
        nodes = [node for node in members if not (but_for and re.search(but_for, word_for(node)))]
        function = None if members else self._find(source)[0]
        parts = (part for node in ([function] if function else nodes) for part in ast.walk(node))
        uses = Counter(map(word_for, parts))
        return {word: uses[word] for word in sorted(self.words.split()) if uses[word]}

    def _find(self, source: Source) -> tuple[Function | None, list[ast.ClassDef]]:
        owner, _, name = self.function.rpartition(".")
        classes = source.lineage(owner)
        return look_up(classes, name) if classes else (source.function(self.function), [])


class Presence(Reliance):
    """The code uses these words, in whatever way."""

    def outline(self, source: Source) -> list[str]:
        return list(self._count(source))


@dataclass(frozen=True)
class Count(Reliance):
    """A class uses these words in no more and no fewer places."""

    # A pattern for the names of the methods that never run beside the fix.
    but_for: str = ""

    def outline(self, source: Source) -> list[str]:
        return [f"{word} {count}" for word, count in self._count(source, self.but_for).items()]


@dataclass(frozen=True)
class Order(Reliance):
    """A function makes these calls and assignments in one order, and under the same conditions.

    Its exits count if `return`, `raise`, `continue` or `break` are among the words.
    """

    # How many of its parameters count, after `self`.
    parameters: int = 0

    def outline(self, source: Source) -> list[str]:
        function, parents = self._find(source)
        if function is None:
            return ["absent"]
        classes = source.lineage(self.function.rpartition(".")[0])
        steps = outline_of(function, frozenset(self.words.split()), classes, parents)
        return [_signature(function, self.parameters), *steps]


def _signature(function: Function, count: int) -> str:
    given = function.args
    names = [parameter.arg for parameter in (*given.posonlyargs, *given.args)]
    for index, default in enumerate(given.defaults, len(names) - len(given.defaults)):
        names[index] += f"={ast.unparse(default)}"
    names += [f"*{rest.arg}" for rest in (given.vararg, *given.kwonlyargs, given.kwarg) if rest]
    names = [name for name in names if name != "self"]
    shown = ", ".join(names if count == ALL else names[:count])
    return f"{'async ' * isinstance(function, ast.AsyncFunctionDef)}def({shown})"
