"""A function is its module and name. Two that would pass for one are refused."""

import contextlib
import enum
import functools
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from cachectl.errors import CacheUsageError

_CONSTANT = (type(None), bool, int, float, str, bytes, frozenset, enum.Enum)
_DEEPEST = 4
_MOST_REMEMBERED = 10_000


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    # `multiprocessing` renames the main module in its children.
    return f"{named.__module__}.{named.__qualname__}".replace("__mp_main__", "__main__")


def _parts(value: Any, depth: int = 0) -> Iterator[Any]:
    """A function's code, and all that it was built around."""
    held: list[Any] = []
    cls = type(value)  # `isinstance` would make a proxy, such as Flask's, fetch its object
    if issubclass(cls, functools.partial):
        held = [value.func, *value.args, *value.keywords.items()]
    elif cls is MethodType:
        held = [value.__func__, value.__self__]
    elif cls is FunctionType:
        held = [value.__code__, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).items()]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if name not in (value.__name__, "__class__"):
                held.append(cell)  # in case it is assigned further down, to who knows what
                with contextlib.suppress(ValueError):
                    held[-1] = cell.cell_contents
    elif cls is tuple:
        held = list(value)
    elif not depth and hasattr(value, "__wrapped__"):
        held = [value.__wrapped__]
    else:
        yield value
    for each in held if depth < _DEEPEST else ():
        yield from _parts(each, depth + 1)


def _is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is CodeType:  # wherever it stands in its file
        compared = ("co_code", "co_names", "co_consts")
        return all(getattr(one, name) == getattr(other, name) for name in compared)
    return issubclass(type(one), _CONSTANT) and bool(one == other)


class Authors:
    """Of one cache's decorated functions."""

    def __init__(self) -> None:
        self._parts: dict[tuple[str, str], list[Any]] = {}
        self._classes: dict[Hashable, str] = {}

    def checked_name(self, function: Any, family: str) -> str:
        name, parts = name_of(function), list(_parts(function))
        first = _first(self._parts, (name, family), parts)
        if len(first) != len(parts) or not all(map(_is_same, first, parts)):
            raise CacheUsageError(
                f"two different functions are both called {name}, and share the keys {family}",
                "Put whatever distinguishes them in the key template. If they return the same "
                "results, give both the same name=.",
            )
        return name

    def first_class(self, place: Hashable, name: str) -> str:
        """The name of the class that was first seen in this `place` of a function's keys."""
        return _first(self._classes, place, name)  # type: ignore[no-any-return]


def _first(seen: dict[Any, Any], key: Hashable, value: Any) -> Any:
    return seen.setdefault(key, value) if len(seen) < _MOST_REMEMBERED else seen.get(key, value)
