"""Short spellings of values, by which many rows can be screened quickly.

Postgres spells a row, and Python a cached value. A gist that both have is a reason to compare them
properly, and never more than that.
"""

import datetime
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from cachectl.discover.catalog import TEXT_TYPES, UUID, ListedTable, TypedColumn
from cachectl.keynames.ids import usual_spellings
from cachectl.stale.equality import unwrapped

SEPARATOR = "\x1f"
_LENGTH, _MOST_OF_A_VALUE, _DEPTH = 40, 300, 3
_LARGEST_JSON_BYTES, _JSON_LENGTH = 8000, 600
_PUNCTUATION = '{}[],:"'
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ]\d\d:(\d\d:\d\d)")
_NUMBER = re.compile(r"-?\d{1,30}(?:\.\d{1,30})?")
_LEAST_EPOCH_S = 10**9
_MOST_BITS = 20


def row_gists(table: ListedTable) -> str:
    """SQL for one text that holds them all."""
    spelled = ", ".join(filter(None, map(_column_gist, table.columns)))
    return f"array_to_string(ARRAY[{spelled}], chr({ord(SEPARATOR)}))"


def _column_gist(column: TypedColumn) -> str | None:
    name = column.quoted
    if column.type in TEXT_TYPES:
        return f"left({name}::text, {_LENGTH})"
    if column.type == "numeric":
        return f"trim_scale({name})::text"
    if column.type.startswith("timestamp"):  # the part that most zones leave alone
        return f"to_char({name}, 'MI:SS')"
    if column.type == "date":
        return f"to_char({name}, 'YYYY-MM-DD')"
    if column.type == "bytea":
        return f"encode(substr({name}, 1, {_LENGTH // 2}), 'hex')"
    small = f"CASE WHEN pg_column_size({name}) <= {_LARGEST_JSON_BYTES} THEN"
    if column.type in ("json", "jsonb", "array"):
        gaps = f"repeat(chr({ord(SEPARATOR)}), {len(_PUNCTUATION)})"
        return (
            f"{small} translate(left({name}::text, {_JSON_LENGTH}), '{_PUNCTUATION}', {gaps}) END"
        )
    return f"{small} left({name}::text, {_LENGTH}) END"


def value_gists(value: Any) -> set[str]:
    return set(itertools.islice(_gists(value, _DEPTH), _MOST_OF_A_VALUE)) - {""}


def _gists(value: Any, depth: int) -> Iterator[str]:
    value = unwrapped(value)
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            if depth:
                yield from _gists(each, depth - 1)
    elif isinstance(value, bytes):
        yield value[: _LENGTH // 2].hex()
    elif isinstance(value, bool):
        yield str(value).lower()
    elif isinstance(value, int) and value.bit_length() > 128:
        return
    elif value is not None:
        yield from _gists_of_text(
            value.isoformat() if isinstance(value, datetime.date) else str(value)
        )


def _gists_of_text(text: str) -> Iterator[str]:
    yield text[:_LENGTH]
    if moment := _TIME.match(text):
        yield from moment.groups()
    elif UUID.fullmatch(text):
        yield usual_spellings(text)[0]
    elif _NUMBER.fullmatch(text):
        number = Decimal(text)
        yield f"{number.normalize():f}"
        yield f" {text}"  # inside JSON
        if number in (0, 1):
            yield "true" if number else "false"
        for seconds in (int(number), int(number) // 1000):
            if _LEAST_EPOCH_S <= seconds < 10 * _LEAST_EPOCH_S:
                yield f"{seconds // 60 % 60:02}:{seconds % 60:02}"


def rarity_bits(value: Any) -> float:
    """Roughly how unlikely it is that an unrelated value is the same."""
    if value is None or isinstance(value, bool) or value in ("true", "false"):
        return 1
    if isinstance(value, datetime.datetime):
        return _MOST_BITS
    if isinstance(value, datetime.date):
        return 8
    return min(2 * len(str(value)), _MOST_BITS)
