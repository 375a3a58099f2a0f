"""The rows that a filter is made of: a table's columns or a query's, and whether they are safe."""

import hmac
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from psycopg import sql

from cachectl.errors import UsageError
from cachectl.keynames.ids import KIND_OF_TYPE, MAX_COLUMNS
from cachectl.protocol.filters.layout import Origin
from cachectl.servers import postgres
from cachectl.servers.postgres import Connection, scalar
from cachectl.servers.postgres_catalog import Column, Relation, find_column, find_table
from cachectl.servers.user_query import bare

SQL = {
    name: sql.SQL(text)
    for name, text in postgres.statements("cachectl.bloom", "source.sql").items()
}
_LOWERED = (
    "Build from --query 'SELECT lower(column::text) COLLATE \"C\" FROM ...', and look up only "
    "values that are lowered in the same way."
)
_AS_TEXT = (
    "Keys can be integer, text, varchar, char, uuid or bytea. Choose another --column, or turn "
    "this one into one of those with --query, and look values up in that same form."
)


@dataclass(frozen=True)
class Source:
    origin: Origin
    kinds: str
    table: Relation | None
    unattended: bool = False  # a follower reads it, and nobody would see that freeze

    @property
    def rows(self) -> sql.Composable:
        """What follows FROM."""
        if self.table is None:
            return _subquery(self.origin.query)
        return sql.SQL("{} WHERE {}").format(self.table.identifier, self.where)

    @property
    def where(self) -> sql.Composable:
        return sql.SQL("({}\n)").format(sql.SQL(self.origin.where or "true"))


def _subquery(query: str) -> sql.Composable:
    # The line break ends a comment.
    return sql.SQL("({}\n) AS query").format(sql.SQL(query))


def reading(
    db: Connection, isolation: str = "READ COMMITTED", **settings: str
) -> AbstractContextManager[None]:
    """A transaction that changes nothing, and fails rather than leave rows out."""
    return postgres.transaction(
        db,
        f"{isolation}, READ ONLY",
        row_security="off",
        statement_timeout=0,
        lock_timeout="30s",
        cursor_tuple_fraction=1,
        jit="off",
        **settings,
    )


def kinds_of(columns: Sequence[Column]) -> str:
    """Refuses the types of which Postgres finds two spellings equal."""
    if len(columns) > MAX_COLUMNS:
        raise UsageError(f"a filter's key has at most {MAX_COLUMNS} columns")
    for column in columns:
        if column.type.endswith("citext") or not column.deterministic:
            raise UsageError(
                f"the column '{column.name}' ignores case or accents (citext or a nondeterministic "
                "collation), so a filter would miss spellings that Postgres finds",
                _LOWERED,
            )
        if column.type not in KIND_OF_TYPE:
            raise UsageError(
                f"the column '{column.name}' is of type {column.type}, "
                "which a filter cannot match safely",
                _AS_TEXT,
            )
    return "".join(KIND_OF_TYPE[column.type] for column in columns)


def key_columns(table: Relation, typed: Sequence[str], option: str = "--column") -> list[Column]:
    if not typed and not table.primary_key:
        names = ", ".join(column.name for column in table.columns[:12])
        raise UsageError(
            f"{table.label} has no primary key", f"Name the key with {option}. It has: {names}."
        )
    return _chosen(table.columns, typed or table.primary_key, table.label)


def _chosen(columns: Sequence[Column], typed: Sequence[str], owner: str) -> list[Column]:
    known = {column.name for column in columns}
    names = [part for each in typed for part in ([each] if each in known else each.split(","))]
    return list(dict.fromkeys(find_column(columns, name, owner) for name in names))


def signature(db: Connection, text: str) -> str:
    """Shows that SQL found in Redis was written by someone who could reach this Postgres."""
    secret = scalar(db, SQL["secret"].format())
    return hmac.new(secret.encode(), text.encode(), "sha256").hexdigest()[:32]


def from_table(db: Connection, name: str, typed: Sequence[str] = (), where: str = "") -> Source:
    _require_primary(db)
    table = find_table(db, name)
    columns = key_columns(table, typed)
    where = bare(where)
    names = tuple(column.name for column in columns)
    origin = Origin(table.database, table.label, names, where, "", where and signature(db, where))
    return Source(origin, kinds_of(columns), table)


def from_query(db: Connection, query: str, typed: Sequence[str] = ()) -> Source:
    _require_primary(db)
    query = bare(query)
    rows = _subquery(query)
    with reading(db):
        # Binary results need the extended protocol, which takes only one statement.
        fields = db.execute(sql.SQL("SELECT * FROM {} LIMIT 0").format(rows), binary=True)
        columns = []
        for field in fields.description or ():
            type_name = scalar(db, SQL["type_name"].as_string(), field.type_code)
            deterministic = KIND_OF_TYPE.get(type_name) not in ("t", "c") or scalar(
                db, SQL["collation"].format(column=sql.Identifier(field.name), rows=rows)
            )
            columns.append(Column(field.name, type_name, deterministic))
    if not columns:
        raise UsageError("the query returns no column")
    columns = _chosen(columns, typed, "the query") if typed else columns
    names, database = tuple(c.name for c in columns), scalar(db, "SELECT current_database()")
    origin = Origin(database, "", names, "", query, signature(db, query))
    return Source(origin, kinds_of(columns), None)


def _require_primary(db: Connection) -> None:
    postgres.require_primary(db, "which may lack the newest rows")
