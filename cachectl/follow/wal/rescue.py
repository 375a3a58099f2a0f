"""Unpublishes a table whose writes Postgres refuses for as long as it is published."""

import contextlib
import logging

import psycopg
from psycopg import sql

from cachectl.follow.state import PUBLICATION
from cachectl.follow.wal import health
from cachectl.follow.wal.slot import SQL
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import describe

log = logging.getLogger("cachectl.follow")

_DROP = sql.SQL("SET LOCAL lock_timeout = 100; ALTER PUBLICATION {} DROP TABLE ONLY {}")


def let_go_of_broken_tables(db: Connection) -> None:
    """If this role owns the publication. It needs no Redis, and covers renamed tables too."""
    published = db.execute(SQL["published_by_us"], [PUBLICATION]).fetchall()
    for table in describe(db, published).values():
        if health.breaks_writes(table):
            with contextlib.suppress(psycopg.errors.LockNotAvailable), db.transaction():
                db.execute(_DROP.format(sql.Identifier(PUBLICATION), table.identifier))
                log.error("%s is no longer published, so that its writes work", table.label)
