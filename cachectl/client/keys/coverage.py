"""Checks that a template holds, or ignores by name, all that a call could depend on."""

import datetime
import enum
import uuid
from collections.abc import Collection, Iterator
from typing import Any

from cachectl.client.values.records import attributes_of, field_names
from cachectl.keynames.templates import SCALARS

Path = tuple[str, ...]

THE_REST = "…"
IDS = {("id",), ("pk",)}
_DAY, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
_FIELDS = {datetime.datetime: _DAY + _TIME, datetime.date: _DAY, datetime.time: _TIME}


def left_out(value: Any, paths: Collection[Path]) -> Iterator[str]:
    """The fields of `value`, an object or a class, that none of the attribute `paths` reaches.

    An id stands for its whole object. A field `_shop` is reached by `shop` too, as by a property.
    """
    if () in paths or value is None or _names_it(value, paths):
        return
    for name in _fields_of(value):
        inner = [path for path in paths if path[0] in (name, name.lstrip("_"))]
        if not inner:
            yield name
        elif not isinstance(value, type) and all(path[1:] for path in inner):
            rest = left_out(getattr(value, name), [path[1:] for path in inner])
            yield from (f"{name}.{each}" for each in rest)


def _names_it(value: Any, paths: Collection[Path]) -> bool:
    names = IDS
    if isinstance(value, enum.Enum):
        names = {("name",), ("value",)}
    elif isinstance(value, uuid.UUID):
        names = {("hex",), ("int",)}
    return not names.isdisjoint(paths)


def _fields_of(value: Any) -> Collection[str]:
    if isinstance(value, type):
        return field_names(value) or ()
    if isinstance(value, SCALARS):
        return next((names for cls, names in _FIELDS.items() if isinstance(value, cls)), [THE_REST])
    held = attributes_of(value)
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        held |= held.pop(name, None) or {}
    held.pop("__orig_class__", None)  # of `Repository[User]()`, which is a matter of its class
    can_be_seen = held or hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return held if can_be_seen else [THE_REST]
