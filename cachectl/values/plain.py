"""Plain data, which every format is read into.

It is None, booleans, numbers, text, bytes, dates, times, durations and uuids, lists and dicts
with text keys, and the four classes here.
"""

import json
from codecs import BOM_UTF8
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

UNREADABLE: Any = object()
_JSON = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal)


class Text(str):
    """A hash's field or a bare string, which may stand for a value of any type."""


class Record(dict[str, Any]):
    """An object's fields. For a model of an ORM, those are its columns."""


class Members(list[Any]):
    """Of a set, so their order means nothing."""


@dataclass(frozen=True)
class Opaque:
    """Stands where something could not be read."""

    what: str  # in our own words, and never from the value


RELATED = Opaque("related rows")


def from_json(text: str | bytes) -> Any:
    """With exact numbers. `UNREADABLE` if it is not JSON."""
    try:
        return _JSON.decode(text if isinstance(text, str) else text.removeprefix(BOM_UTF8).decode())
    except (ValueError, ArithmeticError, RecursionError):
        return UNREADABLE


def text_or_bytes(raw: bytes) -> str | bytes:
    """For a language whose strings can be either."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw
