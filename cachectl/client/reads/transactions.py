"""Whether a load saw what only its caller's transaction can see. Then nobody else may get it."""

import contextlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any

from cachectl.client.reads.sessions import library_of
from cachectl.client.runtime import Job, Runtime, run_blocking

# One row if the transaction has written, or, for one that was open before, keeps a snapshot.
_HAS_WRITTEN = "SELECT 1 WHERE txid_current_if_assigned() IS NOT NULL"
_OR_IS_OLD = " OR current_setting('transaction_isolation') NOT LIKE 'read%'"
_IDLE, _IN_TRANSACTION = 0, 2  # libpq's


def django_connections() -> list[Any]:
    """Of this thread."""
    db = sys.modules.get("django.db")
    return db.connections.all(initialized_only=True) if db and uses_django() else []


async def leaving_no_connection(job: Job, runtime: Runtime) -> None:
    """Django opens a connection for each thread, and closes only those of its requests."""
    try:
        await job
    finally:
        if not runtime.asynchronous:
            _close_django_connections()
        elif uses_django():
            await sys.modules["asgiref.sync"].sync_to_async(_close_django_connections)()


def _close_django_connections() -> None:
    for each in django_connections():
        if each.connection and not each.in_atomic_block:
            each.close()


def is_in_transaction(django_connection: Any) -> bool:
    """The one that a TestCase wraps each test in stands for committed data."""
    blocks = django_connection.atomic_blocks
    return not (blocks[-1]._from_testcase if blocks else django_connection.autocommit)


def django_transactions() -> list[Any]:
    """The driver's connection for each that this thread has open."""
    opened = (each for each in django_connections() if each.connection)
    return [each.connection for each in opened if is_in_transaction(each)]


def uses_django() -> bool:
    return "django.db" in sys.modules and bool(sys.modules["django.conf"].settings.configured)


def _sqlalchemy(session: Any) -> Any:
    """The blocking session or connection inside it, if there is one yet."""
    if hasattr(type(session), "remove"):
        session = session.registry() if session.registry.has() else None
    return getattr(session, "sync_session", getattr(session, "sync_connection", session))


def _orm_sessions(sessions: Sequence[Any]) -> list[Any]:
    found = (_sqlalchemy(each) for each in sessions if library_of(each) == "sqlalchemy")
    return [each for each in dict.fromkeys(found) if hasattr(each, "identity_map")]


def _open_connections(sessions: Sequence[Any]) -> dict[int, Any]:
    """Those in a transaction, by id: the driver's own, or SQLAlchemy's adapter for asyncpg."""
    found = django_transactions()
    for session in sessions:
        if library_of(session) != "sqlalchemy":
            found.append(session.connection if hasattr(session, "fetchone") else session)
        elif (inner := _sqlalchemy(session)) and inner.in_transaction():
            # `Session.connection()` would open one, and cannot choose between several binds.
            for held, *_ in getattr(inner.get_transaction(), "_connections", {0: [inner]}).values():
                pooled = held.connection
                asyncpg = held.dialect.driver == "asyncpg"
                found.append(pooled.dbapi_connection if asyncpg else pooled.driver_connection)
    return {id(each): each for each in found if _is_open(each)}


def _is_open(connection: Any) -> bool:
    driver = getattr(connection, "driver_connection", connection)
    if hasattr(driver, "is_in_transaction"):
        return bool(driver.is_in_transaction())
    if hasattr(getattr(driver, "info", None), "transaction_status"):
        return not driver.closed and driver.info.transaction_status != _IDLE
    return bool(getattr(driver, "in_transaction", True))


async def _is_private(connection: Any, *, old: bool, asynchronous: bool) -> bool:
    """For an open transaction. One that began in the load is clean unless it is seen to write."""
    query = _HAS_WRITTEN + _OR_IS_OLD * old
    if hasattr(connection, "_execute_mutex") and asynchronous:
        async with connection._execute_mutex:
            return bool(await connection.driver_connection.execute(query) != "SELECT 0")
    status = getattr(getattr(connection, "info", None), "transaction_status", None)
    if status is None:
        # SQLite opens one only to write. A query on asyncpg could collide with another task's.
        return old or hasattr(connection, "in_transaction")
    if status != _IN_TRANSACTION:
        return True
    cursor = connection.cursor()
    if not inspect.iscoroutinefunction(cursor.execute):
        with cursor:
            cursor.execute(query)
            return bool(cursor.rowcount)
    if not asynchronous:
        return True
    async with cursor:
        await cursor.execute(query)
        return bool(cursor.rowcount)


def _django_is_private() -> bool:
    found = _open_connections([]).values()
    return any(run_blocking(_is_private(each, old=True, asynchronous=False)) for each in found)


class Watch:
    """Around one call of a loader. Whatever it cannot tell counts as private."""

    def __init__(self, sessions: Sequence[Any], *, asynchronous: bool) -> None:
        self._sessions, self._asynchronous = sessions, asynchronous
        self._open_before: dict[int, Any] = {}
        self._undo = contextlib.ExitStack()
        self.private = False

    def __enter__(self) -> None:
        try:
            self._open_before = _open_connections(self._sessions)
            for session in _orm_sessions(self._sessions):
                self.private |= bool(session.new or session.deleted or session.dirty)
                if len(session.identity_map):
                    self._notice_reuse(session.identity_map)
        except Exception:
            self.private = True

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _notice_reuse(self, rows: Any) -> None:
        """A session answers with the rows that it holds, even to a query, and raises no event."""
        held = {state.key for state in rows.all_states() if state.modified or not state.expired}
        get = rows.get

        def noticing(key: Any, default: Any = None) -> Any:
            self.private |= key in held
            return get(key, default)

        if "get" in vars(rows):  # an enclosing load's
            self._undo.callback(setattr, rows, "get", get)
        else:
            self._undo.callback(delattr, rows, "get")
        rows.get = noticing

    async def saw_private_rows(self) -> bool:
        try:
            now = _open_connections(self._sessions)
            if self.private or not self._open_before.keys() <= now.keys():
                return True
            for place, each in now.items():
                old = place in self._open_before
                if await _is_private(each, old=old, asynchronous=self._asynchronous):
                    return True
            if self._asynchronous and uses_django():  # its queries ran in another thread
                return bool(await sys.modules["asgiref.sync"].sync_to_async(_django_is_private)())
        except Exception:
            return True
        return False
