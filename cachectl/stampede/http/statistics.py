"""Counts what reaches a database, from Postgres's own statistics. It runs none of its queries."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import psycopg
from psycopg import sql

from cachectl.errors import CannotFinish
from cachectl.servers.postgres import Connection, connect, scalar, statements, transaction

# A session hands in its counts within this time of going idle (PGSTAT_IDLE_INTERVAL).
_HANDED_IN_S = 10.5
_QUIET_S = 0.3
_SQL = statements(__package__, "statistics.sql")


@dataclass(frozen=True)
class Count:
    calls: int | None
    source: str
    remark: str | None = None  # why there is no count, or why to doubt it


class StatementCounter:
    """Exact, and at once."""

    source = "pg_stat_statements"

    def __init__(self, db: Connection, schema: str) -> None:
        self._db = db
        self._query = sql.SQL(_SQL["statements"]).format(schema=sql.Identifier(schema))

    def is_usable(self) -> bool:
        """Telling queries from BEGIN and COMMIT takes the right to see their text."""
        try:
            self._read()
        except psycopg.Error:  # it is not loaded, or is an old version
            return False
        return bool(scalar(self._db, _SQL["sees_all"]))

    def _read(self) -> tuple[int, object]:
        calls, *epoch = self._db.execute(self._query).fetchall()[0]
        return int(calls), epoch

    def begin(self) -> None:
        earlier, _ = self._read()
        time.sleep(_QUIET_S)
        self._before = self._read()
        self._others_per_s = (self._before[0] - earlier) / _QUIET_S

    def end(self) -> Count:
        """A refresh in the background may still be running."""
        _wait(partial(scalar, self._db, _SQL["is_busy"]), 0 if self._others_per_s else 5)
        calls, epoch = self._read()
        if epoch != self._before[1]:
            return Count(None, self.source, "pg_stat_statements was reset or overflowed meanwhile")
        remark = (
            f"other clients ran about {self._others_per_s:,.0f} queries a second just before, "
            "and are counted too"
        )
        return Count(calls - self._before[0], self.source, remark if self._others_per_s else None)


class TransactionCounter:
    """Transactions that read a table. Our own is open throughout, and so is never counted."""

    source = "pg_stat_database"

    def __init__(self, db: Connection) -> None:
        self._db = db
        # Before version 15, an idle session keeps its counts until it next works.
        self._hands_in = db.info.server_version >= 150000

    def _fresh(self, name: str, *arguments: object) -> tuple[float, ...]:
        self._db.execute("SELECT pg_stat_clear_snapshot()")
        return tuple(map(float, self._db.execute(_SQL[name], arguments or None).fetchall()[0]))

    def _read(self) -> tuple[bool, tuple[float, ...]]:
        """Whether all counts are in, and the counts."""
        began = time.monotonic()
        within_s = _HANDED_IN_S if self._hands_in else float("inf")

        def pending() -> bool:
            recent, hidden = self._fresh("sessions", min(within_s, 1e9))
            return bool(recent or (hidden and time.monotonic() - began < within_s))

        settled = _wait(pending, _HANDED_IN_S + 2 if self._hands_in else 1)
        time.sleep(_QUIET_S if self._hands_in else 1)  # a session leaves the list a moment early
        return settled, self._fresh("counts")

    def begin(self) -> None:
        self._was_quiet, self._before = self._read()

    def end(self) -> Count:
        settled, now = self._read()
        transactions, scans, active_ms = (a - b for a, b in zip(now, self._before, strict=True))
        quiet = settled and self._was_quiet
        if not (quiet or self._hands_in):
            why = "Postgres 14 holds back the counts of open sessions; install pg_stat_statements"
            return Count(None, self.source, why)
        if min(scans, active_ms) < 0:
            return Count(None, self.source, "the statistics were reset meanwhile")
        # Autovacuum adds transactions and no scans; a join adds scans and no transactions.
        calls = min(transactions, scans) if scans else transactions if active_ms else 0
        remark = "other clients kept the database busy, so the count is rough and includes them"
        return Count(max(round(calls), bool(scans)), self.source, None if quiet else remark)


def _wait(while_true: Callable[[], object], longest_s: float) -> bool:
    """Whether it ended in time."""
    give_up_at = time.monotonic() + longest_s
    while while_true():
        if time.monotonic() >= give_up_at:
            return False
        time.sleep(0.1)
    return True


@contextmanager
def database_counter(dsn: str) -> Iterator[StatementCounter | TransactionCounter]:
    with connect(dsn) as db:
        schema = scalar(db, _SQL["extension"])
        if schema and (counter := StatementCounter(db, schema)).is_usable():
            yield counter
            return
        if scalar(db, "SHOW track_counts") != "on":
            raise CannotFinish("Postgres keeps no statistics: track_counts is off")
        # It holds no snapshot between statements, so vacuum is not held up.
        with transaction(db, "READ COMMITTED, READ ONLY", idle_in_transaction_session_timeout=0):
            yield TransactionCounter(db)
