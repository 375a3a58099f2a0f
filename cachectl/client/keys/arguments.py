"""Spells an object as part of a key."""

import datetime
import decimal
import enum
import html
import inspect
import pathlib
import uuid
from collections.abc import Collection, Iterator
from typing import Any

from cachectl.client.values.records import attributes_of, field_names
from cachectl.errors import CacheUsageError, NoKey

_SELF_SPELLING = (decimal.Decimal, uuid.UUID, datetime.date, datetime.time, pathlib.PurePath)
_PLAIN = {type(None), bool, int, float, str, bytes}
_ROW_STATE = ("_sa_instance_state", "_state")  # of SQLAlchemy's rows, and Django's
_DEEPEST, _MOST_PARTS = 32, 200_000


class _Speller:
    def __init__(self, *, in_order: bool) -> None:
        self._arranged: Any = list if in_order else sorted
        self._parts = 0

    def text(self, value: Any, depth: int) -> str:
        cls = type(value)
        self._parts += 1
        if depth > _DEEPEST or self._parts > _MOST_PARTS:
            raise NoKey(
                f"an argument is nested over {_DEEPEST} levels deep, or has over {_MOST_PARTS:,} "
                "parts"
            )
        if cls in _PLAIN or isinstance(value, _SELF_SPELLING):
            return repr(value)
        if cls is dict:
            inner = self._arranged(self.text(pair, depth + 1) for pair in value.items())
        elif cls in (set, frozenset):
            inner = sorted(self.text(each, depth + 1) for each in value)
        elif cls in (list, tuple) and self._are_plain(value, depth + 1):
            inner = map(repr, value)
        else:
            inner = [self.text(each, depth + 1) for each in _contents(value)]
        return f"{cls.__qualname__}({','.join(inner)})"

    def _are_plain(self, items: Collection[Any], depth: int) -> bool:
        """If so they are counted, and need no step each."""
        fits = depth <= _DEEPEST and self._parts + len(items) <= _MOST_PARTS
        if are_plain := fits and _PLAIN.issuperset(map(type, items)):
            self._parts += len(items)
        return are_plain


def _contents(value: Any) -> Collection[Any]:
    cls: type = type(value)
    if cls in (list, tuple):
        return list(value)
    if isinstance(value, enum.Enum):
        return [value.value]
    if isinstance(value, type):
        return [value.__module__, value.__qualname__]
    if field_names(cls) is not None and not hasattr(value, _ROW_STATE[0]):
        return [sorted(attributes_of(value).items())]
    opaque = cls is object or inspect.isroutine(value) or isinstance(value, Iterator)
    if opaque or any(name in getattr(value, "__dict__", ()) for name in _ROW_STATE):
        raise TypeError(f"it holds a {cls.__name__}")
    try:  # the copy protocol, which fails for whatever has state that Python cannot see
        _, arguments, *rest = value.__reduce_ex__(4)
    except Exception:
        raise TypeError(f"it holds a {cls.__name__}") from None
    return [arguments, *(list(each) if isinstance(each, Iterator) else each for each in rest)]


def spelled_out(value: Any, *, in_order: bool = False) -> str:
    """Every field, at every depth. The order of a dict counts only if asked, and a set has none."""
    try:
        return _Speller(in_order=in_order).text(value, 0)
    except TypeError as error:
        raise CacheUsageError(
            f"a {type(value).__name__} cannot be part of a key: {error}",
            "Name its id in the template, as in {user.id}, or list it in ignore=.",
        ) from None


def unmarked(value: Any) -> Any:
    """Plain text for text that is marked as safe HTML, such as a SafeString or a Markup."""
    is_marked = issubclass(type(value), str) and hasattr(value, "__html__")
    return str.__str__(value) if is_marked else value


def checked_text(value: str) -> str:
    """A function that escapes its argument leaves markup alone, which plain text must not get."""
    plain: str = unmarked(value)
    if plain is not value and html.escape(plain) != plain:
        raise NoKey(
            "an argument is marked as safe markup, and would share a key with the same text "
            "unmarked"
        )
    return plain
