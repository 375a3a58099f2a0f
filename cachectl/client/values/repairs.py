"""Gives a decoded value back what JSON lost of it. docs/entry-format.md lists the repairs.

Each step works on a whole column of values, so that many rows cost little more than their decoding.
"""

import zoneinfo
from collections.abc import Callable, Iterable
from datetime import datetime, timezone
from itertools import chain, repeat
from typing import Any

import msgspec

from cachectl.client.values import plain_data

Repairs = dict[str, Any]


def repaired(value: Any, repairs: Repairs) -> Any:
    """`value` is a fresh copy, so it is changed in place where it can be."""
    return _all_repaired([value], repairs)[0]


def _all_repaired(values: list[Any], repairs: Repairs) -> list[Any]:
    for what, how in repairs.items():
        if what == "as":
            values = plain_data.converted(how, values)
        elif what == "zone":
            values = _in_zone(values, zoneinfo.ZoneInfo(how))
        elif what == "zone_name":
            values = [value.replace(tzinfo=timezone(value.utcoffset(), how)) for value in values]
        elif what == "fold":
            values = [value.replace(fold=how) for value in values]
        elif what == "fields":
            for name, inner in how.items():
                _repair_field(values, name, inner)
        elif what == "each":
            values = _with_each_item(values, how)
        elif what == "at":
            values = _with_some_items(values, [(inner, [place]) for place, inner in how])
        elif what == "groups":
            values = _with_some_items(values, how)
        elif what == "keys":
            for value in values:
                _repair_keys(value, how)
        elif what == "then":
            values = _all_repaired(values, how)
        elif what == "class":
            values = plain_data.instances_of(how, values)
        elif what == "float":
            values = [float(how)] * len(values)
        elif what == "default":
            values = [plain_data.with_default(how, value) for value in values]
        elif what == "set":
            for value in values:
                value.__pydantic_fields_set__ = set(how)
        else:
            raise ValueError("a repair of a later version")
    return values


def _in_zone(times: list[Any], zone: zoneinfo.ZoneInfo) -> list[Any]:
    if set(map(type, times)) == {datetime}:  # `combine` takes a third of the time of `replace`
        return [*map(datetime.combine, times, map(datetime.time, times), repeat(zone))]
    return [each.replace(tzinfo=zone) for each in times]


def _repair_field(records: list[Any], name: str, repairs: Repairs) -> None:
    column = _all_repaired([*map(getattr, records, repeat(name))], repairs)
    classes = set(map(type, records))
    put: Callable[..., None] = object.__setattr__  # it passes by a frozen class's guard
    if all(cls.__setattr__ is put for cls in classes):
        put = setattr  # the same, in a third of the time
    elif any(issubclass(cls, msgspec.Struct) for cls in classes):
        put = _put
    for record, value in zip(records, column, strict=True):
        put(record, name, value)


def _put(record: Any, name: str, value: Any) -> None:
    if isinstance(record, msgspec.Struct):
        msgspec.structs.force_setattr(record, name, value)
    else:
        object.__setattr__(record, name, value)


def _repair_keys(mapping: dict[Any, Any], repairs: Repairs) -> None:
    pairs = [*zip(repaired([*mapping], repairs), mapping.values(), strict=True)]
    mapping.clear()
    for key, value in pairs:
        mapping[key] = value


def _items_of(holder: Any) -> list[Any]:
    return [*holder.values()] if isinstance(holder, dict) else [*holder]


def _with_items(holder: Any, items: list[Any]) -> Any:
    if isinstance(holder, dict):
        dict.update(holder, zip(holder, items, strict=True))
        return holder
    return items if type(holder) is list else getattr(holder, "_make", type(holder))(items)


def _with_each_item(holders: list[Any], repairs: Repairs) -> list[Any]:
    items = _all_repaired([*chain.from_iterable(map(_items_of, holders))], repairs)
    start, rebuilt = 0, []
    for holder in holders:
        rebuilt.append(_with_items(holder, items[start : start + len(holder)]))
        start += len(holder)
    return rebuilt


def _with_some_items(holders: list[Any], groups: Iterable[tuple[Repairs, list[int]]]) -> list[Any]:
    rows = [*map(_items_of, holders)]
    for repairs, places in groups:
        cells = [(row, place) for row in rows for place in places]
        column = _all_repaired([row[place] for row, place in cells], repairs)
        for (row, place), value in zip(cells, column, strict=True):
            row[place] = value
    return [*map(_with_items, holders, rows)]
