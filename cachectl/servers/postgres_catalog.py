"""Turns the names that people type into tables and columns, as the catalog has them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import psycopg
from psycopg import sql

from cachectl.errors import UsageError, did_you_mean
from cachectl.servers.postgres import Connection, scalar, statements

_SQL = statements("cachectl.servers", "postgres_catalog.sql")
TableName = tuple[str, str]  # the schema and the name, unquoted


@dataclass(frozen=True)
class Column:
    name: str
    type: str  # under any domains; "enum" for every enum
    deterministic: bool = True  # whether its collation compares bytes
    number: int = 0
    version: str = ""  # changes with every ALTER of the column


@dataclass(frozen=True)
class Trigger:
    name: str
    enabled: str  # pg_trigger.tgenabled
    version: str  # changes even if the trigger is disabled and then restored


@dataclass(frozen=True)
class Member:
    """A table, or one of its partitions or inheritance children."""

    oid: int
    name: str
    kind: str  # pg_class.relkind
    partition: bool
    file: int  # changes when the rows are rewritten or truncated
    triggers: tuple[Trigger, ...]
    label: str
    logged: bool
    identity: str  # pg_class.relreplident
    identity_columns: tuple[str, ...]  # empty if that is FULL, or there is none
    primary_key_is_usable: bool  # as a replica identity, which a deferrable one is not


@dataclass(frozen=True)
class Relation:
    database: str
    schema: str
    name: str
    label: str  # qualified and quoted, so that it names this table for every role
    kind: str
    readable: bool  # as a whole, and not only by grants on columns
    primary_key: tuple[str, ...]
    columns: tuple[Column, ...]
    members: tuple[Member, ...]  # itself first
    generated: tuple[str, ...] = ()
    virtual: tuple[str, ...] = ()  # generated columns that are not stored
    # Those that name it. Each has a version, or None if it leaves rows or columns out.
    publications: dict[str, str | None] = field(default_factory=dict)

    @property
    def key(self) -> TableName:
        return self.schema, self.name

    @property
    def identifier(self) -> sql.Identifier:
        return sql.Identifier(self.schema, self.name)

    def column(self, typed: str) -> Column:
        return find_column(self.columns, typed, self.label)


def find_column(columns: Sequence[Column], typed: str, owner: str) -> Column:
    by_name = {column.name: column for column in columns}
    bare = typed.strip()
    quoted = len(bare) > 2 and bare[0] == bare[-1] == '"'
    as_sql = bare[1:-1].replace('""', '"') if quoted else bare.lower()
    if found := by_name.get(typed) or by_name.get(as_sql):
        return found
    raise UsageError(f"{owner} has no column '{typed}'", did_you_mean(typed, by_name))


def describe(db: Connection, names: Sequence[TableName]) -> dict[TableName, Relation]:
    """Those of the tables that exist."""
    schemas, tables = [schema for schema, _ in names], [name for _, name in names]
    rows = db.execute(_SQL["describe"], (schemas, tables))
    found = (msgspec.json.decode(row[0], type=Relation) for row in rows)
    return {table.key: table for table in found}


def resolve(db: Connection, typed: str) -> TableName | None:
    """Call it outside a transaction, which a malformed name would abort."""
    try:
        oid = scalar(db, "SELECT to_regclass(%s)::oid::bigint", typed)
    except (
        psycopg.errors.InvalidName,
        psycopg.errors.SyntaxError,
        psycopg.errors.FeatureNotSupported,
    ):
        oid = None
    except (psycopg.DataError, UnicodeError):
        return None
    row = db.execute(_SQL["resolve"], {"oid": oid, "text": typed}).fetchone()
    return (row[0], row[1]) if row else None


def find_table(db: Connection, typed: str) -> Relation:
    name = resolve(db, typed)
    if name and (table := describe(db, [name]).get(name)):
        return table
    known = [row[0] for row in db.execute(_SQL["names"])]
    raise UsageError(
        f"there is no table '{typed}' in the database {db.info.dbname}", did_you_mean(typed, known)
    )
