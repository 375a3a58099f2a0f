"""Tells functions apart, across processes, so that none answers with another's entry."""

import enum
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from cachectl.client.keys.arguments import spelled_out
from cachectl.client.runtime import STATE_LOCK
from cachectl.errors import CacheUsageError

_CONSTANT = (type(None), bool, int, float, str, bytes, enum.Enum, type)
_DEEPEST = 4
_MOST_REMEMBERED = 10_000


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))
    return isinstance(value, _CONSTANT)


def _code_text(code: CodeType) -> str:
    inner = [_code_text(each) for each in code.co_consts if isinstance(each, CodeType)]
    constants = spelled_out(list(filter(_is_constant, code.co_consts)))
    return f"{code.co_code.hex()}{code.co_names}{constants}{inner}"


def _traits(value: Any, depth: int = 0) -> Iterator[Any]:
    """Text for what every process would see alike, and the object itself for the rest."""
    held: list[Any] = []
    if _is_constant(value):
        yield spelled_out(value)
    elif isinstance(value, functools.partial):
        held = [
            value.func,
            *value.args,
            *(part for pair in value.keywords.items() for part in pair),
        ]
    elif inspect.ismethod(value):
        held = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        yield f"{value.__module__}.{value.__qualname__}".replace("__mp_main__", "__main__")
        yield _code_text(value.__code__) if value.__name__ == "<lambda>" else value.__code__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            try:
                held += [] if name in (value.__name__, "__class__") else [cell.cell_contents]
            except ValueError:  # it is assigned further down, to who knows what
                held.append(cell)
    elif hasattr(value, "__wrapped__") and not depth:
        held = [value.__wrapped__]
    else:
        yield type(value).__qualname__
        yield value
    for each in held if depth < _DEEPEST else ():
        yield from _traits(each, depth + 1)


class Authors:
    """Of one cache's decorated functions."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], tuple[list[CodeType], list[Any]]] = {}

    def name_of(self, function: Any, family: str) -> str:
        """Its module and name, with the constants that it has captured."""
        traits = list(_traits(function))
        name = " ".join(each for each in traits if type(each) is str)
        codes = [each for each in traits if type(each) is CodeType]
        objects = [each for each in traits if type(each) not in (str, CodeType)]
        with STATE_LOCK:
            if len(self._first) >= _MOST_REMEMBERED:
                del self._first[next(reversed(self._first))]
            if self._first.setdefault((name, family), (codes, objects))[0] != codes:
                name += "".join(map(_code_text, codes))  # it was defined again, as in a notebook
            _, first_objects = self._first.setdefault((name, family), (codes, objects))
        if any(mine is not theirs for mine, theirs in zip(objects, first_objects, strict=False)):
            raise CacheUsageError(
                f"two functions on the keys {family} differ only in the objects that they hold",
                "Give each its own template or name=, or the same name= if they answer alike.",
            )
        return name
