"""The tables of a database, and the unique indexes in which an id from a key can be looked up."""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import psycopg

from cachectl.servers.postgres import Connection, statements, transaction
from cachectl.servers.postgres_catalog import Column, TableName
from cachectl.stale.equality import folded

_SQL = statements("cachectl.discover", "catalog.sql")
_CATALOG_TIMEOUT = "30s"
LOCK_TIMEOUT = "250ms"
INTEGER_TYPES = ("smallint", "integer", "bigint")
TEXT_TYPES = ("text", "character varying", "character", "citext")
INTEGER = re.compile(r"-?[0-9]{1,19}")
UUID = re.compile(r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32})")
DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_KEY_TYPES = (*INTEGER_TYPES, *TEXT_TYPES, "numeric", "uuid", "date", "enum")


@dataclass(frozen=True)
class TypedColumn(Column):
    quoted: str = ""
    cast: str = ""  # its type, as SQL names it
    labels: tuple[str, ...] = ()  # of an enum

    def can_hold(self, text: str) -> bool:
        """Whether Postgres would read the text as its type, with no error."""
        if self.type in (*INTEGER_TYPES, "numeric"):
            return bool(INTEGER.fullmatch(text)) and abs(int(text)) < 2**63
        if self.type == "uuid":
            return bool(UUID.fullmatch(text))
        if self.type == "date":
            return _is_date(text)
        return text in self.labels if self.type == "enum" else bool(text) and "\0" not in text


def _is_date(text: str) -> bool:
    try:
        return bool(DATE.fullmatch(text) and datetime.date.fromisoformat(text))
    except ValueError:
        return False


@dataclass(frozen=True)
class _ListedIndex:
    oid: int
    primary: bool
    numbers: tuple[int, ...]  # of its columns; 0 for an expression
    has_expressions: bool
    has_condition: bool


@dataclass(frozen=True, eq=False)
class ListedTable:
    key: TableName
    label: str  # as this role would type it
    qualified: str
    readable: bool  # as a whole, and not only by grants on columns
    problem: str | None
    columns: tuple[TypedColumn, ...]  # those that this role may read
    indexes: tuple[_ListedIndex, ...]

    @cached_property
    def by_field(self) -> dict[str, TypedColumn]:
        """By the folded name that a value's field would have."""
        return {folded(column.name): column for column in self.columns}

    @cached_property
    def primary_key(self) -> list[str]:
        numbers = [number for each in self.indexes if each.primary for number in each.numbers]
        return [column.name for column in self.columns if column.number in numbers]


@dataclass(frozen=True)
class Index:
    table: ListedTable
    columns: tuple[TypedColumn, ...]
    lowered: tuple[bool, ...]  # for each, whether the index holds lower() of it
    condition: str | None  # of a partial index
    primary: bool = field(default=False, compare=False)

    @property
    def is_whole_row(self) -> bool:
        """As in a table of links, which has nothing but its key."""
        return len(self.table.columns) == len(self.columns) > 1

    def where(self, operands: Sequence[str]) -> str:
        """SQL that this index answers with one row at most."""
        terms = [
            f"lower({column.quoted}) = lower({operand})"
            if lowered
            else f"{column.quoted} = {operand}"
            for column, lowered, operand in zip(self.columns, self.lowered, operands, strict=True)
        ]
        return " AND ".join([*terms, self.condition] if self.condition else terms)


@dataclass(frozen=True)
class Catalog:
    tables: int  # that have a unique index
    indexes: Sequence[Index]
    left_out: dict[ListedTable, str]  # and why


def read_catalog(db: Connection) -> Catalog:
    with transaction(
        db, "READ COMMITTED, READ ONLY", statement_timeout=_CATALOG_TIMEOUT, jit="off"
    ):
        tables = [
            msgspec.json.decode(row[0], type=ListedTable) for row in db.execute(_SQL["tables"])
        ]
    tables = [table for table in tables if table.indexes]
    left_out = {table: table.problem for table in tables if table.problem}
    listed = [(table, each) for table in tables if not table.problem for each in table.indexes]
    special = [each.oid for _, each in listed if each.has_condition or each.has_expressions]
    definitions = _definitions(db, special)
    indexes = []
    for table, each in listed:
        if not (each.has_condition or each.has_expressions):
            indexes.append(_index(table, each, None, [""] * len(each.numbers)))
        elif each.oid in definitions:
            indexes.append(_index(table, each, *definitions[each.oid]))
        else:
            left_out[table] = "a lock hid its partial and expression indexes"
    # A table can have the same index twice.
    return Catalog(len(tables), list(dict.fromkeys(filter(None, indexes))), left_out)


def _definitions(db: Connection, oids: list[int]) -> dict[int, tuple[str | None, list[str]]]:
    """By index, its condition and its parts. None at all while a migration holds one's table."""
    limits = {"statement_timeout": _CATALOG_TIMEOUT, "lock_timeout": LOCK_TIMEOUT}
    try:
        with transaction(db, "READ COMMITTED, READ ONLY", **limits):
            rows = db.execute(_SQL["definitions"], [oids]).fetchall()
    except psycopg.errors.LockNotAvailable:
        return {}
    return {oid: (condition, parts) for oid, condition, parts in rows}


def _index(
    table: ListedTable, listed: _ListedIndex, condition: str | None, parts: Sequence[str]
) -> Index | None:
    """None if a key's name could not spell one of its parts."""
    by_part: dict[int | str, TypedColumn] = {}
    for each in table.columns:
        by_part[each.number] = each
        by_part[f"lower({each.quoted})"] = by_part[f"lower({each.quoted}::text)"] = each
    columns = []
    for number, part in zip(listed.numbers, parts, strict=True):
        column = by_part.get(number or part)
        if column is None or column.type not in _KEY_TYPES or column in columns:
            return None
        columns.append(column)
    lowered = tuple(not number for number in listed.numbers)
    return Index(table, tuple(columns), lowered, condition, listed.primary)
