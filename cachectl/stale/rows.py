"""Compares one cached value with the rows of its query. It does no I/O, and never unpickles."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from cachectl.protocol.entries import NOT_FOUND
from cachectl.stale.equality import UNREADABLE, Text, folded, from_json, same, unwrapped
from cachectl.stale.judgement import Judgement
from cachectl.stale.stored import Stored

Row = Sequence[Any]
MOST_ROWS = 200
# What applications store to say that a row does not exist.
_NOT_FOUND = re.compile(
    r"(?i)[_<]*(?:|null|nil|none|N;|not.?(?:found|exists?)|missing|undefined|tombstone)[_>]*"
)
# As text: PHP's serialize, Python's oldest pickles, base64 of pickles, Java objects and gzip, YAML.
_SERIALIZED = re.compile(
    r'[aOC]:\d+:|s:\d+:"|[idb]:[-\d.]+;$|(?s:[(cVSIFL].*\n.*\.$)'
    r"|(?:gA[IMQSU]|rO0AB|H4sI)[\w+/=]{8}|--- "
)
_ENVELOPES = ("data", "value", "attributes", "fields", "result", "payload", "item", "record", "row")
_SAYS_NO_ROW = re.compile(r"(?i)found|exist|missing|error|absent|deleted")
_CANNOT_READ = "it is not JSON or plain text"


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

    def judge(self, stored: Stored, rows: Sequence[Row]) -> Judgement:
        if len(rows) > MOST_ROWS:
            return Judgement(unknown=f"its query returns over {MOST_ROWS} rows")
        if stored.entry:
            value = None if stored.entry.kind == NOT_FOUND else from_json(stored.entry.payload)
            return self._value(value, rows)
        if isinstance(stored.value, dict):
            fields = {_text(name): _text(value) for name, value in stored.value.items()}
            return self._value(fields, rows)
        raw = stored.value or b""
        text = _text(raw)
        if len(rows) == 1 == len(self._columns) and same(text, rows[0][0]):
            return Judgement(compared=self._columns)
        if _NOT_FOUND.fullmatch(text.strip('"')):
            return self._value(None, rows)
        if (value := from_json(text)) is not UNREADABLE and isinstance(value, str | dict | list):
            return self._value(value, rows)
        plain = text.replace("\n", "").replace("\t", "").isprintable() and text[0] not in "{["
        return self._value(text if plain and not _SERIALIZED.match(text) else UNREADABLE, rows)

    def _value(self, value: Any, rows: Sequence[Row]) -> Judgement:
        one_column, value = len(self._columns) == 1, unwrapped(value)
        if value is UNREADABLE:
            return Judgement(unknown=_CANNOT_READ)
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
            held = len(self._columns) == 1 and str(value).lower() not in ("0", "false", "-1")
        unknown = "it has no row, and may be a way to say so"
        return Judgement("row-gone") if held else Judgement(unknown=unknown)

    def _by_column(self, value: Mapping[str, Any]) -> dict[str, Any]:
        places = ((self._places.get(folded(name)), each) for name, each in value.items())
        return {self._columns[place]: each for place, each in places if place is not None}

    def _fields_of(self, value: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """By column. An envelope such as {"data": {...}} is looked into; a related row is not."""
        own = self._by_column(value)
        candidates = [own]
        for name, each in value.items():
            if isinstance(each, dict) and folded(name) not in self._places:
                inner = self._by_column(each)
                ids = [
                    same(v, stored.get(n, v)) for n, v in inner.items() if folded(n) in self._ids
                ]
                has_id = any(folded(column) in self._ids for column in own)
                is_the_row = all(ids) and not has_id if ids else not own
                if is_the_row or name.lower() in _ENVELOPES:
                    candidates.insert(0, inner)
        return max(candidates, key=len)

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
            if folded(name) not in self._ignored
        }
        compared = [name for name, answer in answers.items() if answer is not None]
        if differing := {
            n: (cached[n], stored[n]) for n, answer in answers.items() if answer is False
        }:
            return Judgement("differs", None, compared, differing)
        if doubtful := [name for name, answer in answers.items() if answer is None]:
            return Judgement(
                unknown=f"its field {doubtful[0]} is spelled in a way that cannot be compared"
            )
        others = set(map(folded, stored)) - self._ids - self._ignored
        if not answers or (others and set(map(folded, answers)) <= self._ids):
            return Judgement(unknown="it has no field in common with the query, beyond its id")
        return Judgement(compared=compared)

    def _list(self, values: Sequence[Any], rows: Sequence[Row]) -> Judgement:
        """In any order, since a query without ORDER BY promises none."""
        if not values or not rows:
            return Judgement("row-exists" if rows else "row-gone" if values else None)
        if len(self._columns) > 1 and not isinstance(values[0], dict):
            return Judgement(unknown="it is a list of values with no names")
        if len(values) != len(rows):
            return Judgement("differs", differences={"(rows)": (len(values), len(rows))})
        left, compared = list(rows), dict[str, None]()
        for value in values:
            verdicts = []
            for row in left:
                verdicts.append(verdict := self._row(value, row))
                if not verdict.stale and not verdict.unknown:
                    del left[len(verdicts) - 1]
                    compared |= dict.fromkeys(verdict.compared)
                    break
            else:
                return min(verdicts, key=lambda each: len(each.differences))
        return Judgement(compared=list(compared))


def _text(raw: bytes) -> Text:
    return Text(raw.decode(errors="surrogateescape"))
