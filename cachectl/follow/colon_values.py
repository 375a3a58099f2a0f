"""Remembers which of a table's values hold a colon, for a sweep of the whole table.

`user:{name}` fits `user:7:cart` only if someone is named `7:cart`, and after a TRUNCATE the table
can no longer say. Only digests are kept.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import psycopg
from psycopg import sql

from cachectl.follow import keys
from cachectl.follow.state import SQL, Followed
from cachectl.servers.postgres import Connection, scalar, transaction

MOST_ROWS_READ = 1_000_000  # the follower also notes every one that it sees
MOST_KEPT = 10_000
_DIGEST_BYTES = 8


def _digest(value: bytes) -> bytes:
    return hashlib.sha256(value.rstrip(b" ")).digest()[:_DIGEST_BYTES]


def text_columns(followed: Followed, kinds: keys.Kinds) -> list[str]:
    templates = (keys.parse(text) for text in followed.evict if not keys.is_tag(text))
    named = {column for template in templates for column in template.columns}
    return sorted(column for column in named if kinds.get(column) in ("t", "c"))


def finding(followed: Followed, kinds: keys.Kinds) -> sql.Composed | None:
    """The query for the digests of those that the table holds now."""
    if not (columns := text_columns(followed, kinds)):
        return None
    return sql.SQL(SQL["find_colon_values"]).format(
        texts=sql.SQL(", ").join(sql.SQL("concat({})").format(sql.Identifier(c)) for c in columns),
        table=sql.Identifier(*followed.key),
        most_rows=MOST_ROWS_READ,
        most_values=MOST_KEPT + 1,
    )


@dataclass(frozen=True)
class ColonValues:
    digests: frozenset[bytes]

    @classmethod
    def read(cls, db: Connection, table_id: str) -> "ColonValues":
        kept = scalar(db, SQL["colon_values"], table_id) or b""
        return cls(
            frozenset(kept[i : i + _DIGEST_BYTES] for i in range(0, len(kept), _DIGEST_BYTES))
        )

    def with_present(self, db: Connection, followed: Followed, kinds: keys.Kinds) -> "ColonValues":
        """Also those that came while changes were missed, if this role may read the table."""
        found: list[tuple[bytes]] = []
        refused = (
            psycopg.ProgrammingError,
            psycopg.errors.LockNotAvailable,
            psycopg.errors.QueryCanceled,
        )
        if not self.are_usual and (query := finding(followed, kinds)):
            limits = transaction(db, lock_timeout="100ms", statement_timeout="1s")
            with contextlib.suppress(*refused), limits:
                found = db.execute(query).fetchall()
        return ColonValues(self.digests | {digest for (digest,) in found})

    @property
    def are_usual(self) -> bool:
        """There are too many to keep, so any value may be one."""
        return len(self.digests) > MOST_KEPT

    def has(self, value: bytes) -> bool:
        return self.are_usual or _digest(value) in self.digests


class ColonRecorder:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._full: set[str] = set()

    def note(self, followed: Followed, kinds: keys.Kinds, rows: Sequence[keys.Row]) -> None:
        if followed.id in self._full:
            return
        values = [row.get(column) for column in text_columns(followed, kinds) for row in rows]
        if digests := {_digest(value.encode()) for value in values if value and ":" in value}:
            known = ColonValues.read(self._db, followed.id)
            if known.are_usual:
                self._full.add(followed.id)
            elif new := digests - known.digests:
                self._db.execute(SQL["add_colon_values"], [b"".join(new), followed.id])
