"""Ends a scan that is in the application's way.

An ALTER TABLE waits for a scan's lock, and then every query of the table waits for the ALTER. No
timeout ends a scan whose client has stopped reading, so a second session watches it from inside
Postgres, which goes on if this process freezes.
"""

import logging
import select
from collections.abc import Iterator
from contextlib import closing, contextmanager

import psycopg
from psycopg import sql
from psycopg.pq import DiagnosticField

from cachectl.errors import CannotFinish
from cachectl.servers.postgres import FROZEN_AFTER_S, Connection, open_connection, statements

log = logging.getLogger("cachectl.follow")

_SQL = statements("cachectl.bloom", "source.sql")
_RAISED = b"P0001"


@contextmanager
def giving_way(db: Connection, *, unattended: bool) -> Iterator[None]:
    """For the rest of the transaction. An `unattended` one also ends if this process freezes."""
    pid, transaction = db.execute(_SQL["this_transaction"]).fetchall()[0]
    watching = sql.SQL(_SQL["give_way"]).format(
        pid=pid, transaction=transaction, frozen_s=FROZEN_AFTER_S if unattended else None
    )
    info = db.info
    same_server = {"host": info.host, "hostaddr": info.hostaddr, "port": str(info.port)}
    try:
        watcher = open_connection(info.dsn, password=info.password, **same_server)
    except CannotFinish as error:
        log.warning("A migration would have to wait for this scan: %s", error)
        yield
        return
    with closing(watcher):
        watcher.pgconn.send_query(watching.as_bytes(watcher))
        watcher.pgconn.flush()
        try:
            yield
        except psycopg.OperationalError as error:
            if why := _why_it_ended(watcher):
                raise CannotFinish(
                    why, "Nothing was changed. You can run the command again."
                ) from error
            raise


def _why_it_ended(watcher: Connection) -> str | None:
    libpq = watcher.pgconn
    while True:
        while libpq.is_busy():
            if not select.select([libpq.socket], [], [], 1)[0]:
                return None
            libpq.consume_input()
        if (result := libpq.get_result()) is None:
            return None
        if result.error_field(DiagnosticField.SQLSTATE) == _RAISED:
            return (result.error_field(DiagnosticField.MESSAGE_PRIMARY) or b"").decode()
