"""Builds dataclasses from stored JSON, and holds every value to its annotation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints, is_typeddict

_T = TypeVar("_T")
_Reader = Callable[[Any], Any]
_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_MOST_LEVELS = 32


class WrongField(TypeError):
    """A stored value that does not fit its annotation, with the path to it."""

    def __init__(self, problem: str, *path: object) -> None:
        self.problem, self.path = problem, path

    def __str__(self) -> str:
        return f"its field {'.'.join(map(str, self.path))[:200]!r} {self.problem}"


def build(kind: type[_T], data: Any) -> _T:
    """A dataclass drops the fields that a later version adds, and a TypedDict keeps them."""
    return cast(_T, _reader(cast(Any, kind))(data))


@functools.cache
def _reader(hint: Any) -> _Reader:
    """Annotations are slow to inspect, so each is turned into a function once."""
    origin, parts = get_origin(hint), get_args(hint)
    if hint is Any:
        return _read_any
    if origin is UnionType:
        [read] = (_reader(part) for part in parts if part is not type(None))
        return lambda value: None if value is None else read(value)
    if origin is list:
        read = _reader(parts[0])
        return lambda value: [_at(n, read, each) for n, each in enumerate(_demand(list, value))]
    if origin is dict:
        read = _reader(parts[1])
        return lambda value: {k: _at(k, read, each) for k, each in _demand(dict, value).items()}
    if is_typeddict(hint):
        return _object_reader(hint, set(hint.__required_keys__))
    if dataclasses.is_dataclass(hint):
        fields = dataclasses.fields(hint)
        needed = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}
        read, names = _object_reader(hint, needed), {field.name for field in fields}
        return lambda value: cast(Any, hint)(**{k: v for k, v in read(value).items() if k in names})
    return functools.partial(_demand, hint)


def _object_reader(kind: Any, needed: set[str]) -> _Reader:
    readers = {name: _reader(hint) for name, hint in get_type_hints(kind).items()}

    def read(value: Any) -> dict[str, Any]:
        if missing := needed - _demand(dict, value).keys():
            raise WrongField("is missing", min(missing))
        return {k: _at(k, readers.get(k, _read_any), each) for k, each in value.items()}

    return read


def _at(step: object, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except WrongField as error:
        raise WrongField(error.problem, step, *error.path) from None


def _demand(kind: type, value: Any) -> Any:
    # Not isinstance, to which true is an integer.
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise WrongField(f"must be {_NAMES.get(kind, kind.__name__)}")
    return value


def _read_any(value: Any, level: int = 0) -> Any:
    """Whatever prints the value later must not run out of stack."""
    if level > _MOST_LEVELS:
        raise WrongField("is nested too deeply")
    if isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            _read_any(each, level + 1)
    return value
