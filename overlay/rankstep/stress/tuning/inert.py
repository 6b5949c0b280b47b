"""A value that takes the place of whatever needs a GPU."""

from __future__ import annotations

from typing import Any


class _Inert:
    """Any attribute, call or context of it does nothing, and as a condition it is false."""

    def __getattr__(self, name: str) -> _Inert:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Inert:
        return self

    def __enter__(self) -> _Inert:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __bool__(self) -> bool:
        return False

    def __or__(self, other: object) -> _Inert:
        return self


INERT = _Inert()
