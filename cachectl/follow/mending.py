"""Keeps a published table writable, and follows a table again after a migration has ended that.

Each change here is one message to Postgres, outside any transaction. So a follower that freezes
holds no lock on the application's tables.
"""

import contextlib
import logging
import time
from collections.abc import Collection

import psycopg
from psycopg import sql

from cachectl.follow.scripts import unwritable_query
from cachectl.follow.state import SQL, Followed
from cachectl.servers.postgres import Connection, explained, scalar

log = logging.getLogger("cachectl.follow")

_FIRST_REST_S, _LONGEST_REST_S = 1, 30  # writers queue behind each attempt


def let_go_of_unwritable_tables(db: Connection) -> bool:
    """If this role owns the publication. It needs no Redis, and covers renamed tables too.

    Whether it let any go.
    """
    let_go = False
    for schema, name in db.execute(unwritable_query()).fetchall():
        table = sql.Identifier(schema, name)
        with contextlib.suppress(psycopg.errors.LockNotAvailable):
            db.execute(sql.SQL(SQL["let_go"]).format(table=table, schema=schema, name=name))
            log.error(
                "%s.%s is no longer published: the follower removed it from the publication, "
                "because Postgres was refusing its writes",
                schema,
                name,
            )
            let_go = True
    return let_go


class Mender:
    """Calls the function that `install` left for a table, which has the installer's rights."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._rests: dict[str, tuple[float, float]] = {}  # by table: how long, and until when

    def has_failed(self, table: Followed) -> bool:
        return table.id in self._rests

    def mend(self, tables: Collection[Followed]) -> bool:
        """Whether any was mended."""
        self._rests = {t.id: self._rests[t.id] for t in tables if t.id in self._rests}
        mended = False
        for table in tables:
            rest_s, until = self._rests.get(table.id, (0, 0))
            if time.monotonic() < until:
                continue
            if self._attempt(table, says_why=not until):
                self._rests.pop(table.id, None)
                mended = True
            else:
                rest_s = min(max(2 * rest_s, _FIRST_REST_S), _LONGEST_REST_S)
                self._rests[table.id] = rest_s, time.monotonic() + rest_s
        return mended

    def _attempt(self, table: Followed, says_why: bool) -> bool:
        function = sql.Identifier("cachectl", f"mend_{table.id}")
        if not scalar(self._db, "SELECT to_regproc(%s)", function.as_string()):
            return False  # an earlier cachectl installed it, and the log says to install again
        try:
            self._db.execute(sql.SQL(SQL["mend"]).format(function=function))
        except psycopg.Error as error:
            if self._db.broken:
                raise
            if says_why:
                log.warning("%s cannot be repaired yet: %s", table.label, explained(error))
            return False
        what = "publication was" if table.source == "wal" else "triggers were"
        log.info("%s: its %s repaired after a migration", table.label, what)
        return True
