"""The values that JSON spells as something simpler, and how each is made again from that."""

import dataclasses
import datetime
import decimal
import enum
import functools
import ipaddress
import math
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from types import GenericAlias
from typing import Any

import msgspec

from cachectl.client.values.records import is_model

_KNOWN_TO_MSGSPEC = (
    *(datetime.datetime, datetime.date, datetime.time, datetime.timedelta),
    *(decimal.Decimal, uuid.UUID, bytes, bytearray),
)
ADDRESSES = (
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
    *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
)
FROM_A_SCALAR: dict[type, Callable[[Any], Any]] = {
    **{cls: functools.partial(msgspec.convert, type=cls) for cls in _KNOWN_TO_MSGSPEC},
    **{cls: cls for cls in (int, float, *ADDRESSES)},
}
FROM_A_LIST = (list, tuple, set, frozenset)
FROM_A_DICT = (Counter, OrderedDict)
DEFAULTS = {cls.__name__: cls for cls in (int, float, str, list, dict, set)}
_BY_MSGSPEC = {cls.__name__: cls for cls in _KNOWN_TO_MSGSPEC}
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    **{cls.__name__: convert for cls, convert in FROM_A_SCALAR.items()},
    **{cls.__name__: cls for cls in (*FROM_A_LIST, *FROM_A_DICT)},
    "json": msgspec.json.decode,
}
# These add a link to a serializer or a row, which lasts for one request and is no part of the data.
_STANDS_FOR = {
    "rest_framework.utils.serializer_helpers:ReturnDict": dict,
    "rest_framework.utils.serializer_helpers:ReturnList": list,
    "rest_framework.relations:Hyperlink": str,
}


def name_of_class(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def stands_for(cls: type) -> type:
    return _STANDS_FOR.get(name_of_class(cls), cls)


def converted(name: str, values: list[Any]) -> list[Any]:
    if name in _BY_MSGSPEC:
        return msgspec.convert(values, GenericAlias(list, _BY_MSGSPEC[name]))  # type: ignore[no-any-return]
    return [*map(_CONVERSIONS[name], values)]


def instances_of(name: str, values: list[Any]) -> list[Any]:
    """An Enum's members, or a kind of text such as Django's SafeString.

    The name comes from Redis, so nothing is imported, and no other class is called.
    """
    module, _, path = name.partition(":")
    cls: Any = sys.modules[module]
    for part in path.split("."):
        cls = vars(cls)[part]
    if issubclass(cls, enum.Enum):
        return [*map(cls, values)]
    return [str.__new__(cls, value) for value in values]


def simplified(value: Any) -> Any:
    """With what JSON cannot hold replaced: a dict's key by its JSON, an infinity by a number."""
    if type(value) is float and not math.isfinite(value):
        return math.copysign(sys.float_info.max, value)
    if is_model(type(value)):
        return simplified(value.model_dump(by_alias=False, round_trip=True))
    if dataclasses.is_dataclass(value):
        return {f.name: simplified(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {_as_key(key): simplified(each) for key, each in value.items()}
    return [*map(simplified, value)] if isinstance(value, FROM_A_LIST) else value


def _as_key(key: Any) -> Any:
    if key is None or isinstance(key, bool | float | tuple | frozenset):
        return msgspec.json.encode(key).decode()
    return key


def with_default(name: str, mapping: dict[Any, Any]) -> defaultdict[Any, Any]:
    return defaultdict(DEFAULTS[name], mapping)
