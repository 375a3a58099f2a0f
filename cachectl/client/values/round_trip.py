"""Compares a value with its decoded copy, types and all, and lists what JSON lost of it.

Those repairs are stored with the entry, and made to every copy.
"""

import contextlib
import datetime
import decimal
import enum
import math
import zoneinfo
from collections import defaultdict
from typing import Any

import msgspec

from cachectl.client.values import plain_data
from cachectl.client.values.likeness import SCALARS, labels_of, pickle_alike
from cachectl.client.values.records import attributes_of, field_names, is_model
from cachectl.client.values.repairs import Repairs, repaired

_NONE: Repairs = {}
_MANY = 16  # items, from which a list is compared by its columns
_DEEPEST = 20
_JSON_SCALARS = {str, int, bool, type(None)}


class Changed(Exception):
    """A difference that no repair makes good. Its text holds no part of the value."""


def is_json_as_it_stands(value: Any, depth: int = 0) -> bool:
    """Whether it holds only what JSON keeps exactly, so that no copy needs to be compared."""
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is dict:
        for key in value:
            if type(key) is not str:
                return False
        value = value.values()
    elif type(value) is not list:
        return type(value) in _JSON_SCALARS
    for item in value:
        if type(item) not in _JSON_SCALARS and not (
            depth < _DEEPEST and is_json_as_it_stands(item, depth + 1)
        ):
            return False
    return True


def repairs_of_copy(value: Any, copy: Any) -> Repairs:
    """Two pickles are the quickest proof that nothing was lost, except of a long list."""
    if type(value) is not list or len(value) < _MANY:
        return {} if pickle_alike(value, copy) else repairs_for(value, copy)
    try:
        return repairs_for(value, copy)
    except Changed:
        if pickle_alike(value, copy):  # a class's own `==` can deny it
            return {}
        raise


def repairs_for(before: Any, after: Any, within: tuple[int, ...] = ()) -> Repairs:
    cls: type = type(before)
    if cls in SCALARS and cls is type(after) and before == after:
        return {}
    if id(before) in within:  # a codec such as pickle can keep a cycle
        return {}
    within = (*within, id(before))
    if cls is float and not math.isfinite(before) and repr(before) != repr(after):
        return {"float": repr(before)}
    if cls is not type(after):
        return _of_another_type(before, after, within)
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


def _of_another_type(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    cls = plain_data.stands_for(type(before))
    if isinstance(before, enum.Enum):
        return _as_an_instance(before, after, repairs_for(before.value, after, within))
    if isinstance(before, str) and type(after) is str and str.__eq__(before, after):
        return {} if cls is str else _as_an_instance(before, after, {})
    if cls in plain_data.FROM_A_LIST and type(after) in (list, tuple):
        kind = {} if cls is type(after) else {"as": cls.__name__}
        return _in_items(before, after, within) | kind
    if type(after) is dict:
        if cls is dict:
            return _in_members(before, after, within)
        if cls in plain_data.FROM_A_DICT:
            return _in_members(before, after, within) | {"as": cls.__name__}
        if cls is defaultdict and before.default_factory in plain_data.DEFAULTS.values():
            return _in_members(before, after, within) | {"default": before.default_factory.__name__}
    if cls in plain_data.FROM_A_SCALAR:
        try:
            converted = plain_data.FROM_A_SCALAR[cls](after)
        except (ValueError, TypeError, msgspec.ValidationError):
            converted = after
        if type(converted) is cls:
            return {"as": cls.__name__} | repairs_for(before, converted)
    raise Changed(f"{cls.__name__} would come back as {type(after).__name__}")


def _as_an_instance(before: Any, after: Any, first: Repairs) -> Repairs:
    cls = type(before)
    repairs = first | {"class": plain_data.name_of_class(cls)}
    with contextlib.suppress(Exception):
        copy = repaired(after, repairs)
        if copy is before or (type(copy) is cls and not attributes_of(before)):
            return repairs
    raise Changed(
        f"{cls.__name__} would come back as {type(after).__name__}, "
        "since it holds attributes or is not a member of its module"
    )


def _is_its_fields(cls: type) -> bool:
    """A record's own `==` can skip fields, and a plain class has none."""
    return field_names(cls) is not None or all("__eq__" not in vars(c) for c in cls.__mro__[:-1])


def _in_items(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    if len(before) != len(after):
        raise Changed("a list's length would change")
    if len(before) >= _MANY:
        olds, news = [*before], [*after]
        labels = labels_of(olds, news)
        places = dict(zip(labels, range(len(labels)), strict=True))
        needed = {label: repairs_for(olds[at], news[at], within) for label, at in places.items()}
        return _by_place([*map(needed.__getitem__, labels)]) if any(needed.values()) else {}
    found = [
        _NONE if type(old) is type(new) in SCALARS and old == new else repairs_for(old, new, within)
        for old, new in zip(before, after, strict=True)
    ]
    return _by_place(found)


def _by_place(found: list[Repairs]) -> Repairs:
    if not any(found):
        return {}
    if found.count(found[0]) == len(found):
        return {"each": found[0]}
    # Rows mostly need the same few repairs, so each is written once, with its places.
    groups: dict[str, tuple[Repairs, list[int]]] = {}
    spelled: dict[int, str] = {}  # by id, since rows that are alike share one dict
    for place, repairs in enumerate(found):
        if repairs:
            text = spelled.get(id(repairs)) or spelled.setdefault(id(repairs), repr(repairs))
            groups.setdefault(text, (repairs, []))[1].append(place)
    if all(len(places) == 1 for _, places in groups.values()):
        return {"at": [pair for pair in enumerate(found) if pair[1]]}
    return {"groups": [*groups.values()]}


def _in_members(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    changed = f"the keys of a {type(before).__name__} would change"
    if len(before) != len(after):
        raise Changed(changed)
    try:
        if not isinstance(before, dict):
            twins = {member: member for member in after}
            if _in_items(before, [twins[member] for member in before if member in twins], within):
                raise Changed("they would be of another type")
            return {}
        keys = [
            _NONE if type(old) is type(new) is str and old == new else _in_key(old, new, within)
            for old, new in zip(before, after, strict=True)
        ]
    except Changed as change:
        raise Changed(f"{changed}: {change}") from None
    repairs = _in_items([*before.values()], [*after.values()], within)
    return repairs | {"keys": _by_place(keys)} if any(keys) else repairs


def _in_key(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    """JSON's keys are text, which is the JSON of a key that has no other spelling."""
    try:
        return repairs_for(before, after, within)
    except Changed as change:
        try:
            inner = msgspec.json.decode(after)
        except (TypeError, msgspec.DecodeError):
            raise change from None
    return {"as": "json", "then": repairs_for(before, inner, within)}


def _in_time(before: Any, after: Any) -> Repairs:
    zone, repairs = before.tzinfo, {}
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key and after.tzinfo is not zone:
        repairs["zone"] = zone.key
    elif zone is not None and zone.utcoffset(None) is None and type(zone) is not type(after.tzinfo):
        raise Changed(f"a time would lose its {type(zone).__name__} zone; use zoneinfo's")
    elif before.utcoffset() != after.utcoffset():
        raise Changed("a time's offset would change")
    elif before.tzname() not in (None, after.tzname()):  # as `astimezone()` gives
        repairs["zone_name"] = before.tzname()
    if before.replace(tzinfo=None) != after.replace(tzinfo=None):
        raise Changed("a time would change")
    return repairs | ({"fold": before.fold} if before.fold != after.fold else {})


def _in_fields(before: Any, after: Any, within: tuple[int, ...]) -> Repairs:
    old, new, name = attributes_of(before), attributes_of(after), type(before).__name__
    repairs: Repairs = {}
    if field := min(old.keys() ^ new.keys(), default=""):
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
