"""Reads every key of a source from one snapshot, already spelled as `values.spell` would."""

from collections.abc import Generator, Iterator
from contextlib import closing

from psycopg import sql

from cachectl.bloom.source import SQL, Source, kinds_of, reading
from cachectl.errors import CannotFinish
from cachectl.servers.postgres import Connection, scalar
from cachectl.servers.postgres_catalog import Table, describe
from cachectl.servers.prefetch import ahead

_PAGES_PER_CALL = 512
_ROWS_PER_FETCH = 20_000
_FIRST_WITH_RANGES = 140_000
_TEXT = {"b": "encode({}, 'hex')"}  # a cast spells the other kinds, and strips char's padding


def count(db: Connection, source: Source) -> int:
    with reading(db):
        query = sql.SQL("SELECT count(*) FROM {}").format(source.rows)
        return int(db.execute(query, binary=True).fetchall()[0][0])


def batches(db: Connection, source: Source) -> Generator[list[bytes], None, None]:
    """Rows with a NULL in the key are left out: no lookup can match them."""
    table = source.table
    if (
        table
        and not source.origin.where
        and _is_plain(table)
        and db.info.server_version >= _FIRST_WITH_RANGES
    ):
        # One snapshot for all ranges, or an updated row could move to a page already read.
        with reading(db, "REPEATABLE READ"):
            # Before the snapshot, to which a table that was rewritten since would look empty.
            db.execute(sql.SQL("LOCK {} IN ACCESS SHARE MODE").format(table.identifier))
            if not _is_plain(_unchanged(db, source, table)):
                raise _altered(table)
            with closing(ahead(_by_pages(db, source, table))) as joined:
                for batch, separator in joined:
                    yield batch.split(separator)
    else:
        with reading(db):
            yield from _by_cursor(db, source)


def _is_plain(table: Table) -> bool:
    return table.kind == "r" and table.heap and table.readable and len(table.members) == 1


def _altered(table: Table) -> CannotFinish:
    return CannotFinish(f"{table.label} was altered just now", "Run the command again.")


def _unchanged(db: Connection, source: Source, table: Table) -> Table:
    """The table as it is now that a lock holds it still."""
    now = describe(db, [table.key]).get(table.key)
    if not now or kinds_of([now.column(name) for name in source.origin.columns]) != source.kinds:
        raise _altered(table)
    return now


def _texts(source: Source) -> list[sql.Composed]:
    return [
        sql.SQL(_TEXT.get(kind, "{}::text")).format(sql.Identifier(name))
        for kind, name in zip(source.kinds, source.origin.columns, strict=True)
    ]


def _spelled(source: Source) -> sql.Composed:
    parts = (sql.SQL("convert_to({}, 'UTF8')").format(text) for text in _texts(source))
    return sql.SQL(" || decode('00', 'hex') || ").join(parts)


def _by_pages(db: Connection, source: Source, table: Table) -> Iterator[tuple[bytes, bytes]]:
    """The server joins each range's keys into one value, which spares Python a step a row."""
    if source.kinds in ("i", "u", "b"):
        separator, joined = b",", sql.SQL("string_agg({}, ',')").format(*_texts(source))
    else:
        separator = b"\xff"  # never part of UTF-8
        joined = sql.SQL("string_agg({}, decode('ff', 'hex'))").format(_spelled(source))
    relation = scalar(db, "SELECT %s::regclass::oid::bigint", table.label)
    cursor = db.cursor(binary=True)
    for first in range(0, scalar(db, SQL["pages"].as_string(), relation), _PAGES_PER_CALL):
        bounds = {"first": f"({first},0)", "end": f"({first + _PAGES_PER_CALL},0)"}
        cursor.execute(SQL["page_range"].format(joined=joined, table=table.identifier, **bounds))
        assert cursor.pgresult is not None
        if (batch := cursor.pgresult.get_value(0, 0)) is not None:
            yield batch, separator


def _by_cursor(db: Connection, source: Source) -> Iterator[list[bytes]]:
    declare = sql.SQL("DECLARE keys NO SCROLL CURSOR FOR SELECT {} FROM {}")
    cursor = db.cursor(binary=True)
    cursor.execute(declare.format(_spelled(source), source.rows))
    if source.table:
        _unchanged(db, source, source.table)
    while rows := cursor.execute(f"FETCH {_ROWS_PER_FETCH} FROM keys").fetchall():
        yield [value for (value,) in rows if value is not None]
