"""The WAL as a source of changes: keeps a slot, reads it, and notices any gap in it.

The position is saved in the follower's own transaction, and only later confirmed to Postgres. So a
slot that is further on than the saved position was moved by someone else.
"""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator

import psycopg

from cachectl.errors import CachectlError
from cachectl.follow.changes import Batch, Tables
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.state import Installation
from cachectl.follow.wal import slot
from cachectl.follow.wal.reader import WalReader
from cachectl.follow.wal.slot import SQL
from cachectl.follow.wal.stream import WalStream
from cachectl.servers.postgres import Connection, explained, open_connection, scalar

log = logging.getLogger("cachectl.follow")

BATCH = 10_000
PATIENCE_S = 0.2  # for the stream to reach the present
_GUARD_PATIENCE_S = 0.05
_START_S = 5
_CREATION_S = 0.2  # after that it goes on in the background
_DURABLE_AFTER_S = 1  # the follower's commits do not wait for their flush
_LONGEST_NAP_S = 0.02
_FAILED = psycopg.pq.TransactionStatus.INERROR


class Wal:
    """Its own faults stop no other source. They are reported, and it starts again at a check."""

    def __init__(self, dsn: str, db: Connection, metrics: FollowerMetrics) -> None:
        self._dsn, self._db, self._metrics = dsn, db, metrics
        self._wanted = False
        self._side: Connection | None = None  # for what must commit, or may fail, by itself
        self._stream: WalStream | None = None
        self._reader: WalReader | None = None
        self._horizon: int | None = None
        self._saved: deque[tuple[float, int]] = deque()
        self._problem: str | None = None

    def watch(self) -> tuple[list[WalStream], float]:
        """What to wait on for a change, and for how long at most."""
        if self._reader and (since := self._reader.held_since):
            return [], min((time.monotonic() - since) / 2, _LONGEST_NAP_S)
        return [self._stream] if self._stream and self._reader else [], float("inf")

    def has_changes(self, *, exact: bool) -> bool | None:
        self._horizon = None
        if not self._wanted:
            return False
        with self._surviving():
            if reader := self._reader:
                horizon = self._ask("horizon") if exact else None
                if reader.has_change(horizon, _GUARD_PATIENCE_S):
                    self._horizon = horizon
                    return True
                return False if horizon and reader.position >= horizon else None
        return None

    def take(self, installation: Installation, *, checking: bool) -> Batch:
        found, horizon, self._horizon = installation, self._horizon, None
        self._wanted = found.uses_wal
        with self._surviving():
            if not self._wanted:
                self._retire(found)
                return Batch("wal")
            repeats = self._reader is None
            if checking:
                self._keep_open(found)
            if reader := self._reader:
                horizon = self._ask("horizon") if checking else horizon
                patience_s = PATIENCE_S if checking else _GUARD_PATIENCE_S
                by_table, rows = reader.take(found.tables, BATCH, horizon, patience_s)
                caught_up = horizon is not None and reader.position >= horizon
                more = rows >= BATCH or reader.has_change()
                # Last, since a fault of the stream drops the batch and not the transaction.
                if checking:
                    self._save(reader)
                if checking and caught_up and any(t.leaving_wal for t in found.tables):
                    self._db.execute(SQL["drained"])
                return Batch("wal", by_table, rows, caught_up, more, repeats, (), reader.strangers)
        return Batch("wal", caught_up=not self._wanted, repeats=True)

    def review(self, installation: Installation, tables: Tables) -> set[str]:
        now = slot.find(self._db, installation) if installation.uses_wal else None
        self._metrics.retained.set(now.retained_bytes if now else 0)
        self._metrics.retention_limit.set((now and now.limit_bytes) or float("inf"))
        return {f"the WAL is not read: {self._problem}"} if self._problem else set()

    def release(self) -> None:
        if self._stream:
            self._stream.close()
        if self._side:
            self._side.close()
        self._side = self._stream = self._reader = self._horizon = None
        self._saved.clear()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, CachectlError) as error:
            self.release()
            if self._db.broken or self._db.pgconn.transaction_status == _FAILED:
                raise
            self._metrics.errors.inc()
            self._problem = str(explained(error) if isinstance(error, psycopg.Error) else error)

    def _connection(self) -> Connection:
        self._side = self._side or open_connection(self._dsn)
        return self._side

    def _ask(self, name: str) -> int:
        return int(scalar(self._connection(), SQL[name]))

    def _keep_open(self, found: Installation) -> None:
        if problem := slot.standby_problem(self._db):
            raise CachectlError(problem)
        if not found.publication_oid:
            raise CachectlError("the publication was dropped; run follow install again")
        if self._reader and (found.wal_position is None or found.has_new_publication):
            self.release()
        if self._reader or not self._has_a_slot(found):
            return
        assert self._stream
        position = int(scalar(self._db, "SELECT wal_position FROM cachectl.state"))
        self._stream.start(found.slot, position, _START_S)
        self._reader = WalReader(self._stream, position, self._snapshot, self._followers_of)
        self._problem = None

    def _has_a_slot(self, found: Installation) -> bool:
        """Makes one if need be, over several calls. It leaves an idle stream."""
        side = self._connection()
        if self._stream is None:
            if not scalar(self._db, "SELECT pg_try_advisory_xact_lock(%s)", slot.LOCK):
                return False
            now, self._stream = slot.find(side, found), WalStream(self._dsn)
            why = slot.why_unusable(now, found)
            if now and not why:
                slot.free(side, now)
                if scalar(side, SQL["timeline"]) != found.wal_timeline:
                    self._start_over(found, "Postgres has failed over, or was restored")
                elif (now.confirmed or 0) > (found.wal_position or 0):
                    self._start_over(found, "the replication slot was moved on")
                return True
            if now:
                slot.drop(side, now)
            log.warning("Making a new replication slot: %s %s", found.slot, why)
            self._stream.create_slot(found.slot)
            # Under the follower's lock, so that an uninstall will find the slot.
            deadline = time.monotonic() + _CREATION_S
            while self._stream.is_busy() and self._stream.wait(deadline - time.monotonic()):
                pass
        if self._stream.is_busy():
            self._db.execute(SQL["advance"], [None])
            self._problem = "its new slot waits for an open transaction to end"
            return False
        self._start_over(found, "the replication slot is new")
        return True

    def _start_over(self, found: Installation, because: str) -> None:
        if not (now := slot.find(self._db, found)):
            raise CachectlError("the replication slot was dropped")
        missed = slot.with_a_gap(found)
        # Once the position is saved there is no trace of the gap, so this commit must last.
        self._db.execute("SET LOCAL synchronous_commit = local")
        slot.start_over(self._db, now, missed)
        for table in missed:
            log.warning("%s: %s, so all of its keys are evicted", table.label, because)

    def _save(self, reader: WalReader) -> None:
        now = time.monotonic()
        while self._saved and self._saved[0][0] < now - _DURABLE_AFTER_S:
            reader.confirmed = self._saved.popleft()[1]
        self._saved.append((now, reader.position))
        reader.report()
        self._db.execute(SQL["advance"], [reader.position])

    def _retire(self, found: Installation) -> None:
        self._problem = None
        if self._stream or found.wal_position is not None:
            self.release()
            if now := slot.find(self._connection(), found):
                slot.drop(self._connection(), now)
                log.info("Dropped the replication slot, which no table needs now")
            self._db.execute(SQL["advance"], [None])
            self.release()

    def _snapshot(self) -> str:
        return str(scalar(self._db, "SELECT pg_current_snapshot()::text"))

    def _followers_of(self, oid: int) -> list[str]:
        return [each for (each,) in self._db.execute(SQL["followers"], {"oid": str(oid)})]
