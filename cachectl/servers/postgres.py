"""Postgres connections that work through PgBouncer, and say plainly why they failed."""

import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from importlib.resources import files
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from cachectl.errors import CachectlError, CannotFinish, UsageError
from cachectl.protocol.faults import LoginFault

_ROUND_TRIPS_OF_A_BATCH = 4

Connection = psycopg.Connection[tuple[Any, ...]]

# psycopg also logs what it cannot clean up after an error, which is reported anyway.
logging.getLogger("psycopg").addHandler(logging.NullHandler())

_DRIVER = re.compile(r"^(postgres(?:ql)?)\+\w+(?=://)")  # as SQLAlchemy's URLs have
# Without these, a server that vanishes is waited for over many minutes.
_DEFAULTS = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
# After this long without a word from us, Postgres ends a session that holds up others.
FROZEN_AFTER_S = 8
_USERS_MISTAKES = ("42", "22", "25006", "0A", "3F")


def parameters(dsn: str) -> dict[str, Any]:
    """libpq's own complaints quote the text, and with it the password."""
    try:
        found = conninfo_to_dict(_DRIVER.sub(r"\1", dsn.strip()))
    except (psycopg.ProgrammingError, UnicodeError):
        found = None
    if (
        found is None
        or "@" in str(found.get("host", ""))[1:]
        or not re.fullmatch(r"[\d,]*", str(found.get("port", "")))
    ):
        raise UsageError(
            "the Postgres address is malformed",
            "It looks like postgresql://user:password@host:5432/database. "
            "In a password, write @ / and % as %40 %2F and %25.",
        )
    return found


def without_password(dsn: str) -> str:
    return make_conninfo(**{k: v for k, v in parameters(dsn).items() if "password" not in k})


def open_connection(dsn: str, **changes: str) -> Connection:
    """In autocommit, with no prepared statements. An empty `dsn` means libpq's defaults."""
    timeout = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", 10)}
    settings: dict[str, Any] = _DEFAULTS | timeout | parameters(dsn)
    settings |= {"client_encoding": "UTF8", "fallback_application_name": "cachectl", **changes}
    try:
        return psycopg.connect(make_conninfo(**settings), autocommit=True, prepare_threshold=None)
    except psycopg.Error as error:
        why = str(error).splitlines()[0].removeprefix("connection failed: ")
        is_login = re.search("authentication failed|no password supplied", why)
        raise (LoginFault if is_login else CannotFinish)(
            f"cannot connect to Postgres: {why}",
            "Check the address (--dsn or DATABASE_URL), and that the server is running.",
        ) from error


@contextmanager
def connect(dsn: str) -> Iterator[Connection]:
    """`open_connection`, for a block in which every psycopg error is `explained`."""
    with closing(open_connection(dsn)) as db:
        try:
            yield db
        except psycopg.Error as error:
            raise explained(error) from error
        except UnicodeEncodeError as error:
            raise UsageError("a name or a piece of SQL that you gave is not UTF-8") from error


def explained(error: psycopg.Error) -> CachectlError:
    """Only the first line of the server's message: its details can quote rows."""
    state = error.sqlstate or ""
    why = error.diag.message_primary or str(error).partition("\n")[0]
    if not state or state.startswith(("08", "57P")):
        return CannotFinish(f"lost the connection to Postgres: {why}")
    if state == "42501" and error.diag.source_function == "check_enable_rls":
        return CannotFinish(
            f"row security would hide rows from this role: {why}",
            "Connect as a role with BYPASSRLS.",
        )
    if state == "42501":
        return CannotFinish(f"this Postgres role lacks a privilege: {why}")
    if state == "55P03":
        return CannotFinish(
            "gave up waiting for a lock in Postgres",
            "Another transaction holds it; pg_stat_activity shows which. Try again later.",
        )
    kind = UsageError if state.startswith(_USERS_MISTAKES) else CannotFinish
    return kind(f"Postgres says: {why}")


@contextmanager
def transaction(
    db: Connection, mode: str = "READ COMMITTED", **settings: str | int
) -> Iterator[None]:
    """`settings` end with it, or a pooler would hand them to another client. Takes no snapshot."""
    statements = [sql.SQL("SET TRANSACTION ISOLATION LEVEL {}").format(sql.SQL(mode))]
    limits: dict[str, str | int] = {"idle_in_transaction_session_timeout": f"{FROZEN_AFTER_S}s"}
    for name, value in (limits | settings).items():
        statements.append(sql.SQL("SET LOCAL {} = {}").format(sql.Identifier(name), value))
    with db.transaction():
        db.execute(sql.SQL("; ").join(statements))
        yield


def waiting_of_a_batch_s(db: Connection) -> float:
    """The time that a `transaction` with one pipeline of queries spends on the network."""
    round_trips_s = []
    for _ in range(3):
        began = time.monotonic()
        db.execute("SELECT 1")
        round_trips_s.append(time.monotonic() - began)
    return _ROUND_TRIPS_OF_A_BATCH * min(round_trips_s)


def scalar(db: Connection, query: str | sql.Composed, *arguments: object) -> Any:
    """The first column of the first row, or None."""
    row = db.execute(query, arguments or None).fetchone()
    return row[0] if row else None


def require_primary(db: Connection, because: str) -> None:
    if scalar(db, "SELECT pg_is_in_recovery()"):
        raise UsageError(f"this Postgres is a standby, {because}", "Connect to the primary.")


@cache
def statements(package: str, file_name: str) -> dict[str, str]:
    """The parts of a .sql file, each under a line `-- name: ...`."""
    text = files(package).joinpath(file_name).read_text(encoding="utf-8")
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    return {name: body.strip() for name, body in zip(parts[::2], parts[1::2], strict=True)}
