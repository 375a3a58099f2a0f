"""Reads every key of a source from one snapshot, in the form that is hashed."""

import binascii
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing
from functools import partial
from typing import Any

import numpy as np
from psycopg import sql

from cachectl.bloom.bitmap import Batch
from cachectl.bloom.giving_way import giving_way
from cachectl.bloom.source import SQL, Source, kinds_of, reading
from cachectl.errors import CannotFinish
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import Relation, describe

_PAGES_PER_CALL = 512
_NO_PAGE = 2**32 - 1
_FIRST_FETCH, _MOST_FETCHED, _BYTES_PER_FETCH = 50, 20_000, 8 << 20
# Postgres may compress a longer key or keep it elsewhere, so its pages no longer bound its size.
_LONGEST_IN_A_PAGE = 2000
_LONG_KEY = b"\xfe"  # stands for one in a range's keys; it is never part of UTF-8
_SAMPLED_PAGES, _LEAST_SAMPLED_ROWS = 2000, 20_000
_TEXT = {"b": "encode({}, 'hex')"}  # a cast spells the other kinds, and strips char's padding


def _scanning(
    db: Connection, source: Source, isolation: str = "READ COMMITTED"
) -> AbstractContextManager[None]:
    """`verify` asks Redis between two batches, which can take long."""
    patience = {} if source.unattended else {"idle_in_transaction_session_timeout": "5min"}
    return reading(db, isolation, **patience)


def count(db: Connection, source: Source) -> int:
    with _scanning(db, source), giving_way(db, unattended=source.unattended):
        query = sql.SQL("SELECT count(*) FROM {}").format(source.rows)
        return int(db.execute(query, binary=True).fetchall()[0][0])


def sampled_count(db: Connection, source: Source) -> int | None:
    """Spares a large table a second scan. None where a sample would not do."""
    if not (table := source.table):
        return None
    with reading(db):
        share = _SAMPLED_PAGES / max(sum(_pages(db, source, table) or ()), 1)
        if share > 0.25:
            return None
        query = SQL["sample"].format(
            table=table.identifier, percent=share * 100, where=source.where
        )
        found: int = db.execute(query, binary=True).fetchall()[0][0]
    # Few rows may all lie in a few pages.
    return round(found / share) if found >= _LEAST_SAMPLED_ROWS else None


def batches(db: Connection, source: Source) -> Generator[Batch, None, None]:
    """Rows with a NULL in the key are left out: no lookup can match them."""
    if (table := source.table) and _has_readable_pages(table):
        # One snapshot for all ranges, or an updated row could move to a page already read.
        with _scanning(db, source, "REPEATABLE READ"):
            # Before the snapshot, to which a table that was rewritten since would look empty.
            db.execute(sql.SQL("LOCK {} IN ACCESS SHARE MODE").format(table.identifier))
            if (pages := _pages(db, source, _unchanged(db, source, table))) is not None:
                with giving_way(db, unattended=source.unattended):
                    yield from _by_pages(db, source, table, pages)
                return
    with _scanning(db, source), giving_way(db, unattended=source.unattended):
        yield from _by_cursor(db, source, source.rows)


def _has_readable_pages(table: Relation) -> bool:
    return table.kind in ("r", "p") and table.readable


def _pages(db: Connection, source: Source, table: Relation) -> list[int] | None:
    """Of the table and each of its partitions. None if it is not to be read by page."""
    if not _has_readable_pages(table):
        return None
    if source.origin.where:
        # An index may spare most pages, and a join or a subquery would run again for each range.
        explain = sql.SQL("EXPLAIN (FORMAT JSON) SELECT FROM {}").format(source.rows)
        if not _only_scans(db.execute(explain, binary=True).fetchall()[0][0][0]["Plan"]):
            return None
    found = db.execute(SQL["pages"].format(members=[member.oid for member in table.members]))
    pages = [count for (count,) in found]
    return None if None in pages else pages


def _only_scans(plan: dict[str, Any]) -> bool:
    plain = plan["Node Type"] in ("Seq Scan", "Append", "Gather") and "Subplan Name" not in plan
    return plain and all(map(_only_scans, plan.get("Plans", ())))


def _ranges(pages: list[int]) -> Iterator[tuple[int, int]]:
    """Each covers about as many pages in all. The last has no end."""
    # Postgres plans each call for every partition, so many partitions get larger calls.
    per_call, first = min(max(_PAGES_PER_CALL, 16 * len(pages)), 8 * _PAGES_PER_CALL), 0
    while pages := [count for count in pages if count > first]:
        yield first, (first := first + max(per_call // len(pages), 1))
    yield first, _NO_PAGE


def _altered(table: Relation) -> CannotFinish:
    return CannotFinish(f"{table.label} was altered just now", "Run the command again.")


def _unchanged(db: Connection, source: Source, table: Relation) -> Relation:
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
    """A bytea. A lone integer stays a number, of 8 bytes."""
    if source.kinds == "i":
        return sql.SQL("int8send({})").format(sql.Identifier(*source.origin.columns))
    # textsend gives the bytes in the client's encoding, which is UTF-8.
    parts = (sql.SQL("textsend({})").format(text) for text in _texts(source))
    return sql.SQL(" || decode('00', 'hex') || ").join(parts)


def _one_ahead(
    db: Connection, queries: Iterator[sql.Composed | sql.SQL]
) -> Generator[list[tuple[bytes | None]], None, None]:
    """Each query's rows, up to the first that has none. The server is kept one query ahead."""
    with db.pipeline():
        cursor = db.cursor(binary=True).execute(next(queries))
        while rows := cursor.fetchall():
            cursor.execute(next(queries, sql.SQL("SELECT WHERE false")))
            yield rows


def _by_pages(db: Connection, source: Source, table: Relation, pages: list[int]) -> Iterator[Batch]:
    """The server joins each range's keys into one value, which spares Python a step a row."""
    split: Callable[[bytes], Batch]
    if source.kinds == "i":
        split, joined = _numbers, sql.SQL("string_agg({}, NULL)").format(_spelled(source))
    elif source.kinds == "u":
        column = sql.Identifier(*source.origin.columns)
        split, joined = _uuids, sql.SQL("string_agg(uuid_send({}), NULL)").format(column)
    else:
        split = partial(bytes.split, sep=b"\xff")  # nor is this
        joined = sql.SQL(
            "string_agg(CASE WHEN {} THEN decode('fe', 'hex') ELSE {} END, decode('ff', 'hex'))"
        ).format(_is_long(source), _spelled(source))
    queries = (
        SQL["page_range"].format(
            joined=joined,
            table=table.identifier,
            first=f"({first},0)",
            end=f"({end},0)",
            where=source.where,
        )
        for first, end in _ranges(pages)
    )
    has_long_keys = False
    with closing(_one_ahead(db, queries)) as results:
        for ((batch,),) in results:
            if batch is None:
                continue
            if source.kinds not in ("i", "u") and _LONG_KEY in batch:
                has_long_keys = True
                yield [key for key in bytes.split(batch, b"\xff") if key != _LONG_KEY]
            else:
                yield split(batch)
    if has_long_keys:
        yield from _by_cursor(
            db, source, sql.SQL("{} AND {}").format(source.rows, _is_long(source))
        )


def _is_long(source: Source) -> sql.Composed:
    lengths = (sql.SQL("octet_length({})").format(text) for text in _texts(source))
    return sql.SQL("{} > {}").format(sql.SQL(" + ").join(lengths), _LONGEST_IN_A_PAGE)


def _by_cursor(db: Connection, source: Source, rows: sql.Composable) -> Iterator[Batch]:
    declare = sql.SQL("DECLARE keys NO SCROLL CURSOR FOR SELECT {} FROM {}")
    db.execute(declare.format(_spelled(source), rows), binary=True)
    if source.table:
        _unchanged(db, source, source.table)
    count = _FIRST_FETCH

    def fetches() -> Iterator[sql.Composed]:
        while True:
            yield sql.SQL("FETCH {} FROM keys").format(count)

    with closing(_one_ahead(db, fetches())) as results:
        for found in results:
            values = [value for (value,) in found if value is not None]
            each_bytes = sum(map(len, values)) / len(found)
            count = min(math.ceil(_BYTES_PER_FETCH / (each_bytes + 1)), 8 * count, _MOST_FETCHED)
            yield _numbers(b"".join(values)) if source.kinds == "i" else values


def _numbers(joined: bytes) -> Batch:
    return np.frombuffer(joined, ">i8").astype(np.int64)


def _uuids(joined: bytes) -> Batch:
    """Spelling them here takes a fraction of the time that Postgres needs."""
    digits = np.frombuffer(binascii.hexlify(joined), np.uint8).reshape(-1, 32)
    spelled = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    return list(np.ascontiguousarray(spelled).view("S36").ravel().tolist())
