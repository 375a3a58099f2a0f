"""The connections that the loads under way have used, and the question that each is asked."""

import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

_HAS_WRITTEN = "SELECT 1 WHERE txid_current_if_assigned() IS NOT NULL"
_OR_KEEPS_A_SNAPSHOT = " OR current_setting('transaction_isolation') NOT LIKE 'read%'"
_IDLE, _IN_TRANSACTION = 0, 2  # libpq's


def is_open(connection: Any) -> bool:
    """Whether a driver's connection is in a transaction. One that will not say is."""
    driver = getattr(connection, "driver_connection", connection)
    if hasattr(driver, "is_in_transaction"):
        return not driver.is_closed() and bool(driver.is_in_transaction())
    if hasattr(getattr(driver, "info", None), "transaction_status"):
        return not driver.closed and driver.info.transaction_status != _IDLE
    return bool(getattr(driver, "in_transaction", True))


@dataclass
class Use:
    connection: Any  # the driver's own, or SQLAlchemy's adapter for asyncpg
    # Whether the transaction goes on. After it, the connection may be another thread's.
    lasts: Callable[[], bool]
    # Runs the question in the thread that owns the connection, if that is not the caller's.
    in_its_thread: Callable[[Callable[[], bool]], Awaitable[bool]] | None = None
    was_open: bool = field(init=False)  # before the load's first statement

    def __post_init__(self) -> None:
        self.was_open = self.lasts() and is_open(self.connection)

    async def is_private(self, *, asynchronous: bool) -> bool:
        """A transaction that began in the load is clean unless it is seen to write."""
        connection = self.connection
        if not (self.lasts() and is_open(connection)):
            return self.was_open  # it is too late to ask
        query = _HAS_WRITTEN + _OR_KEEPS_A_SNAPSHOT if self.was_open else _HAS_WRITTEN
        if hasattr(connection, "_execute_mutex") and asynchronous:
            async with connection._execute_mutex:
                return bool(await connection.driver_connection.execute(query) != "SELECT 0")
        status = getattr(getattr(connection, "info", None), "transaction_status", None)
        if status is None:
            # SQLite opens one only to write. A query on asyncpg could collide with another task's.
            return self.was_open or hasattr(connection, "in_transaction")
        if status != _IN_TRANSACTION:
            return True
        if inspect.iscoroutinefunction(connection.commit):
            return not asynchronous or await _has_a_row_async(connection, query)
        if asynchronous and self.in_its_thread:
            return await self.in_its_thread(lambda: _has_a_row(connection, query))
        return _has_a_row(connection, query)


def _has_a_row(connection: Any, query: str) -> bool:
    with connection.cursor() as cursor:
        cursor.execute(query)
        return bool(cursor.rowcount)


async def _has_a_row_async(connection: Any, query: str) -> bool:
    async with connection.cursor() as cursor:
        await cursor.execute(query)
        return bool(cursor.rowcount)


@dataclass(eq=False)
class Uses:
    """Of one load."""

    by_owner: dict[object, Use] = field(default_factory=dict)
    held_rows: dict[object, set[Any]] = field(default_factory=dict)  # by a session's identity map
    private: bool = False  # known without asking, or impossible to tell
    open: bool = True  # a task that the loader started can outlive it

    def add(self, owner: object, make: Callable[[], Use]) -> None:
        if self.open and owner not in self.by_owner:
            try:
                self.by_owner[owner] = make()
            except Exception:  # never the application's problem
                self.private = True


# Of the loads that the current code runs inside.
USES: ContextVar[tuple[Uses, ...]] = ContextVar("cachectl_uses", default=())
