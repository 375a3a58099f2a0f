"""Compares one cached value with the rows of its query. It does no I/O."""

import datetime
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from cachectl.protocol.entries import NOT_FOUND
from cachectl.stale.equality import folded, is_markup, same, unwrapped
from cachectl.stale.judgement import Judgement
from cachectl.stale.stored import Stored
from cachectl.values import Opaque, Reading, Record, Text, read

Row = Sequence[Any]
MOST_ROWS = 200
# What applications store to say that a row does not exist.
_NOT_FOUND = re.compile(
    r"(?i)[_<]*+(?:|null|nil|none|N;|not.?(?:found|exists?)|missing|undefined|tombstone)[_>]*"
)
_ENVELOPES = ("data", "value", "attributes", "fields", "result", "payload", "item", "record", "row")
_SAYS_NO_ROW = re.compile(r"(?i)found|exist|missing|error|absent|deleted")
_SUPERSEDED = "its version is older than the row, so Rails serves it only to a read that names none"


def _read(stored: Stored) -> Reading:
    if isinstance(stored.value, dict):
        return Reading(("hash",), {_text(name): _text(each) for name, each in stored.value.items()})
    return read(stored.entry.payload if stored.entry else stored.value or b"")


def content_of(stored: Stored) -> tuple[Reading, Any]:
    """And what it holds if it is of one row: a record or a value, or None if there is no row."""
    reading = _read(stored)
    if stored.entry and stored.entry.kind == NOT_FOUND:
        return reading, None
    value = unwrapped(reading.data)
    if isinstance(value, dict) and list(value) == ["value"]:  # Keyv's envelope
        value = value["value"]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    says_no_row = value in ({}, []) or (isinstance(value, str) and _NOT_FOUND.fullmatch(value))
    return reading, None if says_no_row else value


def is_in_column(reading: Reading, stored: Any) -> bool:
    """A column may hold any layer of a value, as it is."""
    layers = (_text(each) if isinstance(each, bytes) else each for each in reading.sources)
    return bool(same(reading.data, stored)) or any(same(each, stored) for each in layers)


class RowComparer:
    """With `as_object`, the query's one column is a whole row, as `to_jsonb(users)` is."""

    def __init__(
        self,
        columns: Sequence[str],
        ids: Collection[str],
        ignored: Collection[str],
        *,
        as_object: bool = False,
    ) -> None:
        self._columns, self._ids, self._as_object = columns, set(map(folded, ids)), as_object
        self._ignored = set(map(folded, ignored))
        self._places = {folded(name): place for place, name in enumerate(columns)}
        self._ignored_columns = {name for name in columns if folded(name) in self._ignored}
        self._id_columns = {name for name in columns if folded(name) in self._ids}
        self._has_more_than_ids = bool(set(columns) - self._id_columns - self._ignored_columns)

    def judge(self, stored: Stored, rows: Sequence[Row]) -> Judgement:
        if len(rows) > MOST_ROWS:
            return Judgement(unknown=f"its query returns over {MOST_ROWS} rows")
        if stored.entry and stored.entry.kind == NOT_FOUND:
            return self._value(None, rows)
        reading = _read(stored)
        if isinstance(stored.value, dict):
            return replace(self._value(reading.data, rows), format=reading.format)
        verdict = self._reading(reading, rows)
        if verdict.stale == "differs" and self._is_superseded(reading.version, rows):
            verdict = Judgement(unknown=_SUPERSEDED)
        return replace(verdict, format=reading.format, expires_at_s=reading.expires_at_s)

    def _reading(self, reading: Reading, rows: Sequence[Row]) -> Judgement:
        value = reading.data
        is_one_value = len(rows) == 1 == len(self._columns) and not self._as_object
        if is_one_value and is_in_column(reading, rows[0][0]):
            return Judgement(compared=self._columns)
        if self._is_in_keyvs_envelope(value, rows):
            value = value["value"]
        if isinstance(value, str) and _NOT_FOUND.fullmatch(value):
            value = None
        return self._value(value, rows)

    def _is_in_keyvs_envelope(self, value: Any, rows: Sequence[Row]) -> bool:
        """With no TTL it is {"value": ...}, which a row or a column of JSON can be too."""
        if not isinstance(value, dict) or list(value) != ["value"]:
            return False
        if len(self._columns) > 1:
            return "value" not in self._places or isinstance(value["value"], dict | list)
        return not (rows and isinstance(rows[0][0], dict) and "value" in rows[0][0])

    def _is_superseded(self, version: str | None, rows: Sequence[Row]) -> bool:
        """Rails' version of a model is its updated_at in UTC, in 20 digits."""
        place = self._places.get("updatedat")
        if place is None or len(rows) != 1 or not re.fullmatch(r"\d{20}", version or ""):
            return False
        if not isinstance(updated := rows[0][place], datetime.datetime):
            return False
        in_utc = updated.astimezone(datetime.UTC) if updated.tzinfo else updated
        return f"{in_utc:%Y%m%d%H%M%S%f}" != version

    def _value(self, value: Any, rows: Sequence[Row]) -> Judgement:
        one_column, value = len(self._columns) == 1, unwrapped(value)
        if isinstance(value, Opaque):
            said = value.what.startswith("it ")
            return Judgement(unknown=value.what if said else f"it is {value.what}")
        is_null = one_column and len(rows) == 1 and rows[0][0] is None
        if value is None or (is_null and value in ([], {})):  # json_agg of no rows is NULL
            return Judgement("row-exists" if rows and not is_null else None)
        if isinstance(value, list) and not (one_column and rows and isinstance(rows[0][0], list)):
            return self._list(value, rows)
        if not rows:
            return self._without_a_row(value)
        if len(rows) > 1:
            return Judgement(unknown="its query returns several rows, and it is not a list")
        return self._row(value, rows[0])

    def _without_a_row(self, value: Any) -> Judgement:
        if value == {}:
            return Judgement()
        if isinstance(value, dict) and len(self._columns) > 1:
            held = any(
                each is not None and folded(name) not in self._ids
                for name, each in self._fields_of(value, {}).items()
            )
        elif isinstance(value, dict):
            held = any(value.values()) and not any(map(_SAYS_NO_ROW.search, value))
        else:
            is_a_flag = str(value).lower() in ("0", "false", "-1")
            held = len(self._columns) == 1 and not is_a_flag and not is_markup(value)
        unknown = "it has no row, and may be a way to say so"
        return Judgement("row-gone") if held else Judgement(unknown=unknown)

    def _by_column(self, value: Mapping[str, Any]) -> dict[str, Any]:
        places = ((self._places.get(folded(name)), each) for name, each in value.items())
        return {self._columns[place]: each for place, each in places if place is not None}

    def _fields_of(self, value: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        return self._by_column(self.opened(value, stored)[0])

    def other_fields(self, value: Mapping[str, Any]) -> list[str]:
        """Those that the query has no column for."""
        fields, around = self.opened(value, {})
        return [*around, *(name for name in fields if folded(name) not in self._places)]

    def opened(
        self, value: Mapping[str, Any], stored: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], list[str]]:
        """The row's fields, and the names of those around them.

        An envelope such as {"data": {...}} is looked into; a related row is not.
        """
        own = self._by_column(value)
        if isinstance(value, Record) and any(folded(column) in self._ids for column in own):
            return value, []
        candidates: list[tuple[int, str | None]] = [(len(own), None)]
        for name, each in value.items():
            if isinstance(each, dict) and folded(name) not in self._places:
                inner = self._by_column(each)
                ids = [
                    same(v, stored.get(n, v)) for n, v in inner.items() if folded(n) in self._ids
                ]
                has_id = any(folded(column) in self._ids for column in own)
                is_the_row = all(ids) and not has_id if ids else not own
                if is_the_row or name.lower() in _ENVELOPES:
                    candidates.insert(0, (len(inner), name))
        _, envelope = max(candidates, key=lambda each: each[0])
        if envelope is None:
            return value, []
        return value[envelope], [name for name in value if name != envelope]

    def _row(self, value: Any, row: Row) -> Judgement:
        if self._as_object and isinstance(value, dict) and isinstance(row[0], dict):
            inner = RowComparer(list(row[0]), self._ids, self._ignored)
            return inner._compare(inner._fields_of(value, row[0]), row[0])
        stored: dict[str, Any] = dict(zip(self._columns, row, strict=True))
        cached = self._fields_of(value, stored) if isinstance(value, dict) else {}
        if not cached and len(row) == 1:
            cached = {self._columns[0]: value}
        if not cached and not isinstance(value, dict):
            return Judgement(unknown="it is a single value, and its query has several columns")
        return self._compare(cached, stored)

    def _compare(self, cached: Mapping[str, Any], stored: Mapping[str, Any]) -> Judgement:
        answers = {
            name: same(value, stored[name])
            for name, value in cached.items()
            if name not in self._ignored_columns
        }
        compared = [name for name, answer in answers.items() if answer is not None]
        left_out = [name for name, answer in answers.items() if answer is None]
        if differing := {
            n: (cached[n], stored[n]) for n, answer in answers.items() if answer is False
        }:
            return Judgement("differs", None, compared, differing, left_out)
        if compared and not (self._has_more_than_ids and self._id_columns.issuperset(compared)):
            return Judgement(compared=compared, left_out=left_out)
        if left_out:
            return Judgement(
                unknown=f"its field {left_out[0]} is spelled in a way that cannot be compared"
            )
        return Judgement(unknown="it has no field in common with the query, beyond its id")

    def _list(self, values: Sequence[Any], rows: Sequence[Row]) -> Judgement:
        """In any order, since a query without ORDER BY promises none."""
        if not values or not rows:
            return Judgement("row-exists" if rows else "row-gone" if values else None)
        # A tuple such as (expiry, value) is no list of rows.
        kinds = {_kind(each) for each in values if each is not None}
        if len(kinds) > 1 or (len(self._columns) > 1 and kinds != {dict}):
            return Judgement(unknown="it is a list of values with no names")
        if len(values) != len(rows):
            return Judgement("differs", differences={"(rows)": (len(values), len(rows))})
        left, likeliest = dict(enumerate(rows)), self._finder(values[0], rows)
        compared, left_out = dict[str, None](), dict[str, None]()
        for value in values:
            verdicts = []
            for place in itertools.chain(likeliest(value), left):
                if place not in left:
                    continue
                verdicts.append(verdict := self._row(value, left[place]))
                if not verdict.stale and not verdict.unknown:
                    del left[place]
                    compared |= dict.fromkeys(verdict.compared)
                    left_out |= dict.fromkeys(verdict.left_out)
                    break
            else:
                return min(verdicts, key=lambda each: len(each.differences))
        return Judgement(compared=list(compared), left_out=list(left_out))

    def _finder(self, first: Any, rows: Sequence[Row]) -> Callable[[Any], Sequence[int]]:
        """Gives the places of the rows to try first, by the field that best tells rows apart."""
        places: dict[tuple[str | None, str], list[int]] = defaultdict(list)
        names = [*first] if isinstance(first, dict) else [None]
        for name in names:
            column = 0 if name is None else self._places.get(folded(name))
            for place, row in enumerate(rows):
                if self._as_object and isinstance(row[0], dict):
                    places[name, str(row[0].get(name))].append(place)
                elif column is not None:
                    places[name, str(row[column])].append(place)

        def likeliest(value: Any) -> Sequence[int]:
            fields = value.items() if isinstance(value, dict) else [(None, value)]
            found = (places.get((name, str(each))) for name, each in fields)
            return min(filter(None, found), key=len, default=())

        return likeliest


def _kind(value: Any) -> type:
    if isinstance(value, int | float | Decimal):
        return Decimal
    return dict if isinstance(value, dict) else type(value)


def _text(raw: bytes) -> Text:
    return Text(raw.decode(errors="surrogateescape"))
