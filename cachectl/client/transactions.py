"""Whether a load saw what only its caller's transaction can see. Then nobody else may get it."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from cachectl.client.sessions import library_of

# One row if the transaction has written, or, for one that was open before, keeps a snapshot.
_HAS_WRITTEN = "SELECT 1 WHERE txid_current_if_assigned() IS NOT NULL"
_OR_IS_OLD = " OR current_setting('transaction_isolation') NOT LIKE 'read%'"
_IDLE, _IN_TRANSACTION = 0, 2  # libpq's


def django_connections() -> list[Any]:
    """Of this thread."""
    db = sys.modules.get("django.db")
    return db.connections.all(initialized_only=True) if db and uses_django() else []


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


def _drivers(sessions: Sequence[Any]) -> Iterator[Any]:
    yield from (each.connection for each in django_connections() if each.connection)
    for session in sessions:
        if library_of(session) != "sqlalchemy":
            yield session.connection if hasattr(session, "fetchone") else session
        elif (inner := _sqlalchemy(session)) and inner.in_transaction():
            # `Session.connection()` would open one, and cannot choose between several binds.
            held = getattr(inner.get_transaction(), "_connections", {inner: [inner]})
            yield from (first.connection.driver_connection for first, *_ in held.values())


def _is_open(driver: Any) -> bool:
    if hasattr(driver, "is_in_transaction"):
        return bool(driver.is_in_transaction())
    if hasattr(getattr(driver, "info", None), "transaction_status"):
        return not driver.closed and driver.info.transaction_status != _IDLE
    return bool(getattr(driver, "in_transaction", True))


async def _has_rows(driver: Any, query: str, asynchronous: bool) -> bool:
    """True also where it cannot ask. SQLite opens a transaction only to write."""
    if hasattr(driver, "is_in_transaction"):
        return not asynchronous or await driver.execute(query) != "SELECT 0"
    if getattr(getattr(driver, "info", None), "transaction_status", None) != _IN_TRANSACTION:
        return True
    cursor = driver.cursor()
    if not inspect.iscoroutinefunction(cursor.execute):
        with cursor:
            cursor.execute(query)
            return bool(cursor.rowcount)
    if not asynchronous:
        return True
    async with cursor:
        await cursor.execute(query)
        return bool(cursor.rowcount)


class Watch:
    """Around one call of a loader. Whatever it cannot tell counts as private."""

    def __init__(self, sessions: Sequence[Any], *, asynchronous: bool) -> None:
        self._sessions, self._asynchronous = sessions, asynchronous
        self._open_before: dict[int, Any] = {}
        self._undo = contextlib.ExitStack()
        self.private = False

    def __enter__(self) -> None:
        try:
            self._open_before = self._open()
            for session in _orm_sessions(self._sessions):
                self.private |= bool(session.new or session.deleted)
                if len(session.identity_map):
                    self._notice_reuse(session.identity_map)
        except Exception:
            self.private = True

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _open(self) -> dict[int, Any]:
        return {id(driver): driver for driver in _drivers(self._sessions) if _is_open(driver)}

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
            now = self._open()
            if self.private or not self._open_before.keys() <= now.keys():
                return True
            for place, driver in now.items():
                query = _HAS_WRITTEN + _OR_IS_OLD * (place in self._open_before)
                if await _has_rows(driver, query, self._asynchronous):
                    return True
        except Exception:
            return True
        return False
