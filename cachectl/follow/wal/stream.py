"""A replication connection. psycopg has no API for one, so this speaks to libpq."""

import select
import struct
import time

import psycopg
from psycopg.pq import ExecStatus

from cachectl.follow.state import PUBLICATION
from cachectl.servers.postgres import FROZEN_AFTER_S, Connection, open_connection

APPLICATION_NAME = "cachectl_follow"
_STATUS = struct.Struct(">cQQQq?")
_POSTGRES_EPOCH_S = 946_684_800


def format_lsn(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"


def open_replication(dsn: str) -> Connection:
    """It also takes SQL, but none with parameters."""
    db = open_connection(dsn, replication="database", application_name=APPLICATION_NAME)
    # Values are printed by this session's settings, and must come out as the triggers' do.
    db.execute("SET DateStyle = ISO; SET bytea_output = hex; SET statement_timeout = 0")
    return db


class WalStream:
    """Never waits, except in `wait` and for the answer to `start`."""

    def __init__(self, dsn: str) -> None:
        self._db = open_replication(dsn)
        # Postgres does not stop before it has heard from us, or has given us up.
        self._db.execute(f"SET wal_sender_timeout = '{FROZEN_AFTER_S}s'")
        self._libpq = self._db.pgconn

    def close(self) -> None:
        self._db.close()

    def fileno(self) -> int:
        return self._libpq.socket

    def wait(self, timeout_s: float) -> bool:
        return bool(select.select([self], [], [], max(timeout_s, 0))[0])

    def create_slot(self, name: str) -> None:
        """Postgres first waits for every open transaction that has written. See `is_busy`."""
        self._send(f"CREATE_REPLICATION_SLOT {name} LOGICAL pgoutput NOEXPORT_SNAPSHOT")

    def is_busy(self) -> bool:
        """Raises if the command has failed."""
        self._libpq.consume_input()
        while not self._libpq.is_busy():
            if self._result() is None:
                return False
        return True

    def start(self, slot: str, position: int, patience_s: float) -> None:
        options = f"proto_version '1', publication_names '{PUBLICATION}'"
        self._send(f"START_REPLICATION SLOT {slot} LOGICAL {format_lsn(position)} ({options})")
        while self._libpq.is_busy():
            if not self.wait(patience_s):
                raise psycopg.OperationalError("no answer to START_REPLICATION")
            self._libpq.consume_input()
        self._result()

    def read(self) -> bytes | None:
        """The next message, if it has arrived."""
        size, data = self._libpq.get_copy_data(1)
        if size == 0:
            self._libpq.consume_input()
            size, data = self._libpq.get_copy_data(1)
        if size < 0:
            self._result()
            raise psycopg.OperationalError("the server ended the stream")
        return bytes(data) if size else None

    def report(self, confirmed: int, *, wants_reply: bool = False) -> None:
        """Postgres may then remove the WAL before it, and says so whenever it has read further."""
        now_us = round((time.time() - _POSTGRES_EPOCH_S) * 1e6)
        self._libpq.put_copy_data(
            _STATUS.pack(b"r", confirmed, confirmed, confirmed, now_us, wants_reply)
        )
        self._libpq.flush()

    def _send(self, command: str) -> None:
        self._libpq.send_query(command.encode())
        self._libpq.flush()

    def _result(self) -> object:
        result = self._libpq.get_result()
        if result is not None and result.status == ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        return result
