"""Finds which of many values changed in the same way, so that one of them can stand for the rest.

It works on whole columns, at a fraction of the cost of comparing each value with its copy.
"""

import array
import datetime
import decimal
import io
import operator
import pickle
import uuid
from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate, chain, compress, pairwise, repeat
from typing import Any

import msgspec

from cachectl.client.values import plain_data
from cachectl.client.values.records import field_names, is_model, slots_of

Column = list[Any]
Labels = list[Hashable]

SCALARS = {str, int, bool, bytes, type(None)}
_FEWEST = 4  # values, below which a column saves nothing
_DEEPEST = 8  # which also ends a cycle
# All that tells two values of the type apart.
_ESSENCE: dict[type, Callable[[Any], Any]] = {
    uuid.UUID: operator.attrgetter("int"),
    decimal.Decimal: str,
    datetime.date: datetime.date.toordinal,
}


def pickle_alike(value: Any, copy: Any) -> bool:
    """If so they are the same, since a pickle has every type. None is ever loaded."""
    try:
        return _pickled(value) == _pickled(copy)
    except Exception:
        return False


def _pickled(value: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.fast = True  # or equal values would differ in which of their parts are one object
    pickler.dump(value)
    return file.getvalue()


def labels_of(olds: Column, news: Column, depth: int = 0) -> Labels:
    """A label for each value and its copy. Pairs with equal labels need the same repairs."""
    if len(olds) < _FEWEST or depth > _DEEPEST:
        return _by_identity(olds, news)
    types: list[Any] = [*map(type, olds)]
    new_types = [*map(type, news)]
    if len(set(types)) == len(set(new_types)) == 1:
        return _of_one_type(olds, news, depth)
    types = [*zip(types, new_types, strict=True)]
    streams = {}
    for pair in set(types):
        chosen = [*map(pair.__eq__, types)]
        some = [*compress(olds, chosen)], [*compress(news, chosen)]
        streams[pair] = iter(_of_one_type(*some, depth))
    return [*map(next, map(streams.__getitem__, types))]


def _by_identity(olds: Column, news: Column) -> Labels:
    return [*zip(map(id, olds), map(id, news), strict=True)]


def _of_one_type(olds: Column, news: Column, depth: int) -> Labels:
    types = old, new = type(olds[0]), type(news[0])
    if _all_come_back(olds, news, old, new):
        return [types] * len(olds)
    if traits := _traits(olds, news, old, new, depth + 1):
        return [*zip(repeat(types), *traits, strict=False)]
    if old is new and pickle_alike(olds, news):
        return [types] * len(olds)
    if new in SCALARS:  # as for an Enum's members
        return [*zip(repeat(types), map(id, olds), news, strict=False)]
    return _by_identity(olds, news)


def _all_come_back(olds: Column, news: Column, old: type, new: type) -> bool:
    if old is new and old in SCALARS:
        return olds == news
    if old is new is float:
        return array.array("d", olds).tobytes() == array.array("d", news).tobytes()
    if essence := _ESSENCE.get(old):
        copies = _as_type(old, news)
        return copies is not None and [*map(essence, olds)] == [*map(essence, copies)]
    return False


def _as_type(cls: type, news: Column) -> Column | None:
    if type(news[0]) is cls:
        return news
    try:
        return plain_data.converted(cls.__name__, news)
    except msgspec.ValidationError:
        return None


def _traits(olds: Column, news: Column, old: type, new: type, depth: int) -> list[Iterable[Any]]:
    """Columns that together decide each pair's repairs. There are none if that cannot be told."""
    if old is datetime.datetime:
        return _of_times(olds, news)
    if old in (list, tuple) and new in (list, tuple):
        return _of_rows(olds, news, depth)
    if old is new is dict:
        if not (keys := _of_rows(olds, news, depth)):
            return []
        return keys + _of_rows([*map(dict.values, olds)], [*map(dict.values, news)], depth)
    if old is new and field_names(old) and not issubclass(old, tuple | dict):
        return _of_records(olds, news, old, depth)
    return []


def _of_times(olds: Column, news: Column) -> list[Iterable[Any]]:
    copies, time = _as_type(datetime.datetime, news), datetime.datetime
    if copies is None or any(
        [*map(part, olds)] != [*map(part, copies)] for part in (time.date, time.time)
    ):
        return []
    zones, new_zones = ([*map(operator.attrgetter("tzinfo"), each)] for each in (olds, copies))
    traits: list[Iterable[Any]] = [map(type, zones), map(type, new_zones)]
    traits += map(getattr, zones, repeat("key"), repeat(None)), map(operator.is_, zones, new_zones)
    for part in (time.utcoffset, time.tzname, operator.attrgetter("fold")):
        traits += map(part, olds), map(part, copies)
    return traits


def _of_rows(olds: Column, news: Column, depth: int) -> list[Iterable[Any]]:
    lengths = [*map(len, olds)]
    if lengths != [*map(len, news)]:
        return []
    old, new, width = [*chain.from_iterable(olds)], [*chain.from_iterable(news)], lengths[0]
    if lengths.count(width) == len(lengths) and width <= len(lengths):
        return [lengths, *(labels_of(old[at::width], new[at::width], depth) for at in range(width))]
    labels = labels_of(old, new, depth)
    return [[tuple(labels[start:end]) for start, end in pairwise([0, *accumulate(lengths)])]]


def _of_records(olds: Column, news: Column, cls: type, depth: int) -> list[Iterable[Any]]:
    def column(name: str, records: Column) -> Column:
        return [*map(operator.attrgetter(name), records)]

    names, traits = [*slots_of(cls)], list[Iterable[Any]]()
    if hasattr(olds[0], "__dict__"):
        # Repairs name a field, where they give only the place of a dict's key.
        traits.append(map(tuple, column("__dict__", olds)))
        names = ["__dict__", *(name for name in names if hasattr(cls, name))]
    try:
        traits += (labels_of(column(name, olds), column(name, news), depth) for name in names)
    except AttributeError:  # a slot that was never set
        return []
    if is_model(cls):
        given = [column("__pydantic_fields_set__", each) for each in (olds, news)]
        traits += [] if given[0] == given[1] else [map(frozenset, each) for each in given]
    return traits
