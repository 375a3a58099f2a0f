"""Compares a value with its decoded copy, types and all, and lists what JSON lost of it.

Those repairs are stored with the entry, and made to every copy. docs/entry-format.md lists them.
"""

import contextlib
import datetime
import decimal
import zoneinfo
from collections import Counter, OrderedDict
from typing import Any

import msgspec

from cachectl.client.values.records import attributes_of, field_names, is_model

Repairs = dict[str, Any]

_SCALARS = {str, int, bool, bytes, type(None)}
_CONVERSIONS: dict[str, Any] = {c.__name__: c for c in (int, list, tuple, Counter, OrderedDict)}


class Changed(Exception):
    """A difference that no repair makes good. Its text holds no part of the value."""


def repairs_for(before: Any, after: Any, within: tuple[int, ...] = ()) -> Repairs:
    cls: type = type(before)
    if cls in _SCALARS and cls is type(after) and before == after:
        return {}
    if id(before) in within:  # a codec such as pickle can keep a cycle
        return {}
    within = (*within, id(before))
    if cls is not type(after):
        if cls is int and type(after) in (float, decimal.Decimal) and before == after:
            return {"as": "int"}
        if cls in (Counter, OrderedDict) and type(after) is dict:
            return {"as": cls.__name__} | _in_members(before, after, within)
        if {cls, type(after)} != {list, tuple}:
            raise Changed(f"{cls.__name__} would come back as {type(after).__name__}")
        return {"as": cls.__name__} | _in_items(before, after, within)
    if isinstance(before, list | tuple):
        return _in_items(before, after, within)
    if isinstance(before, dict | set | frozenset):
        return _in_members(before, after, within)
    if isinstance(before, datetime.datetime | datetime.time):
        return _in_time(before, after)
    if isinstance(before, float | decimal.Decimal):
        same = repr(before) == repr(after)
    elif _is_its_fields(cls):
        return _in_fields(before, after, within) if before is not after else {}
    else:
        same = True
        with contextlib.suppress(ValueError, TypeError):  # an array has no single answer
            same = bool(before == after)
    if not same:
        raise Changed(f"a {cls.__name__} would come back with another value")
    return {}


def _is_its_fields(cls: type) -> bool:
    """A record's own `==` can skip fields, and a plain class has none."""
    return field_names(cls) is not None or all("__eq__" not in vars(c) for c in cls.__mro__[:-1])


def _in_items(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    if len(before) != len(after):
        raise Changed("a list's length would change")
    found = [repairs_for(old, new, within) for old, new in zip(before, after, strict=True)]
    if not any(found):
        return {}
    if found.count(found[0]) == len(found):
        return {"each": found[0]}
    return {"at": [pair for pair in enumerate(found) if pair[1]]}


def _in_members(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    if isinstance(before, dict):
        keys = list(before), list(after)
    else:
        twins = {member: member for member in after}
        keys = list(before), [twins[member] for member in before if member in twins]
    try:
        changed = len(before) != len(after) or _in_items(*keys, within)
    except Changed as change:
        raise Changed(f"the keys of a {type(before).__name__} would change: {change}") from None
    if changed:
        raise Changed(f"the keys of a {type(before).__name__} would change")
    return (
        _in_items([*before.values()], [*after.values()], within) if isinstance(before, dict) else {}
    )


def _in_time(before: Any, after: Any) -> Repairs:
    zone, repairs = before.tzinfo, {}
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key and after.tzinfo is not zone:
        repairs["zone"] = zone.key
    elif zone is not None and zone.utcoffset(None) is None and type(zone) is not type(after.tzinfo):
        raise Changed(f"a time would lose its {type(zone).__name__} zone; use zoneinfo's")
    elif before.utcoffset() != after.utcoffset():
        raise Changed("a time's offset would change")
    if before.replace(tzinfo=None) != after.replace(tzinfo=None):
        raise Changed("a time would change")
    return repairs | ({"fold": before.fold} if before.fold != after.fold else {})


def _in_fields(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    old, new, name = attributes_of(before), attributes_of(after), type(before).__name__
    repairs: Repairs = {}
    for field in old.keys() ^ new.keys():
        raise Changed(f"{name}.{field} would be {'lost' if field in old else 'added'}")
    for field, value in old.items():
        try:
            if found := repairs_for(value, new[field], within):
                repairs.setdefault("fields", {})[field] = found
        except Changed as change:
            raise Changed(f"in {name}.{field}, {change}") from None
    if is_model(type(before)) and before.model_fields_set != after.model_fields_set:
        repairs["set"] = sorted(before.model_fields_set)
    return repairs


def repaired(value: Any, repairs: Repairs) -> Any:
    """`value` is a fresh copy, so it is changed in place where it can be."""
    for what, how in repairs.items():
        if what == "as":
            value = _CONVERSIONS[how](value)
        elif what == "zone":
            value = value.replace(tzinfo=zoneinfo.ZoneInfo(how))
        elif what == "fold":
            value = value.replace(fold=how)
        elif what == "set":
            value.__pydantic_fields_set__ = set(how)
        elif what == "fields":
            is_struct = isinstance(value, msgspec.Struct)
            put = msgspec.structs.force_setattr if is_struct else object.__setattr__
            for name, inner in how.items():
                put(value, name, repaired(getattr(value, name), inner))
        else:
            value = _with_items(value, how, each=what == "each")
    return value


def _with_items(value: Any, how: Any, *, each: bool) -> Any:
    items = list(value.values() if isinstance(value, dict) else value)
    for place, inner in ((place, how) for place in range(len(items))) if each else how:
        items[place] = repaired(items[place], inner)
    if isinstance(value, dict):
        dict.update(value, zip([*value], items, strict=True))
        return value
    return getattr(value, "_make", type(value))(items)
