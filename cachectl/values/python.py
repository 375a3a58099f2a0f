"""What the calls in a pickle stand for: Python's own types, and the models of its ORMs."""

import datetime
import struct
from decimal import Decimal
from typing import Any
from uuid import UUID

from cachectl.values import pickles
from cachectl.values.parsing import Layer, as_key, to_plain, zone
from cachectl.values.pickles import Call
from cachectl.values.plain import RELATED, Members, Opaque, Record

_OBJECT = Opaque("a Python object")
_LONGEST_NUMBER = 1000


def pickled(raw: bytes) -> Layer:
    return Layer("pickle", to_plain(pickles.parse(raw), _meaning))


def _meaning(node: Any) -> Any:
    if not isinstance(node, Call):
        return node if isinstance(node, dict) else _OBJECT
    match node.name, node.content:
        case "decimal.Decimal", (str(digits),) if len(digits) <= _LONGEST_NUMBER:
            return Decimal(digits)
        case "datetime.date", (packed,):
            return datetime.date(*struct.unpack(">HBB", _bytes(packed)))
        case "datetime.time", (packed, *place):
            return _time(_bytes(packed), place)
        case "datetime.datetime", (packed, *place):
            return _moment(_bytes(packed), place)
        case "datetime.timedelta", (days, seconds, microseconds):
            return datetime.timedelta(days, seconds, microseconds)
        case "uuid.UUID", _:
            return UUID(int=node.state["int"])
        case "_codecs.encode", _:
            return _bytes(node)
        case "django.utils.safestring.SafeString" | "markupsafe.Markup", (str(text),):
            return text
        case "dogpile.cache.api.CachedValue", (value, _) | ((value, _),):
            return value
        case "builtins.set" | "builtins.frozenset" | "__builtin__.set" | "__builtin__.frozenset", (
            list(members),
        ):
            return Members(members)
        case "__builtin__.bytes", ():
            return b""
        case _, (_, {"_parent": Call(state={"_keys": names}), "_data": row}):  # SQLAlchemy's Row
            return Record(zip(map(_column_name, names), row, strict=True))
        case "collections.OrderedDict" | "collections.defaultdict", _:
            return node.fields
    return node.fields or node.items or _from_state(node.state)


def _from_state(state: Any) -> Any:
    match state:
        case {"_result_cache": rows}:  # Django's QuerySet
            return rows
        case {"__dict__": dict(fields)} | (None, dict(fields)):  # pydantic; __slots__
            return Record(fields)
        case {"_state": Call(state=dict(about))}:  # Django's model
            related = [*about.get("fields_cache", ()), *state.get("_prefetched_objects_cache", ())]
            return Record({str(as_key(name)): RELATED for name in related} | _public(state))
        case {"_sa_instance_state": _}:
            return Record({n: RELATED if _is_related(v) else v for n, v in _public(state).items()})
        case dict():
            return Record(state)
    return _OBJECT


def _column_name(name: Any) -> str:
    """SQLAlchemy's can be of a subclass of str."""
    match name:
        case str(text) | Call(content=(str(text), *_)):
            return text
    raise ValueError("not a name")


def _public(fields: dict[Any, Any]) -> dict[Any, Any]:
    return {name: each for name, each in fields.items() if not str(name).startswith("_")}


def _is_related(value: Any) -> bool:
    match value:
        case Call(state={"_sa_instance_state": _} | {"_sa_adapter": _}):
            return True
    return False


def _bytes(packed: Any) -> bytes:
    """Before protocol 3, bytes are a call that encodes text."""
    match packed:
        case Call(name="_codecs.encode", content=(str(text), "latin1")):
            return text.encode("latin-1")
        case bytes():
            return packed
    raise ValueError("not bytes")


def _time(packed: bytes, place: list[Any]) -> datetime.time:
    hour, minute, second = packed[:3]
    tzinfo = _zone(place[0]) if place else None
    return datetime.time(hour & 0x7F, minute, second, int.from_bytes(packed[3:6]), tzinfo)


def _moment(packed: bytes, place: list[Any]) -> datetime.datetime:
    year, month, day = struct.unpack_from(">HBB", packed)
    date = datetime.date(year, month & 0x7F, day)
    return datetime.datetime.combine(date, _time(packed[4:], place)).replace(fold=month >> 7)


def _zone(call: Call) -> datetime.tzinfo:
    match call.name, call.content:
        case "pytz._UTC" | "dateutil.tz.tz.tzutc", _:
            return datetime.UTC
        case "zoneinfo.ZoneInfo._unpickle", (str(name), _):
            return zone(name)
        case ("pytz._p", (_, int(seconds), *_)) | (
            "pydantic_core._pydantic_core.TzInfo",
            (int(seconds),),
        ):
            return datetime.timezone(datetime.timedelta(seconds=seconds))
        case "datetime.timezone" | "psycopg2.tz.FixedOffsetTimezone", (
            Call(name="datetime.timedelta", content=(days, seconds, _)),
            *_,
        ):
            return datetime.timezone(datetime.timedelta(days, seconds))
    raise ValueError("a zone of another library")
