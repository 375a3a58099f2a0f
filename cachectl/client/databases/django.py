"""Django's connections: one for each thread and alias, each with a hook around its queries."""

import sys
from collections.abc import Callable
from typing import Any

from cachectl.client.databases.uses import USES, Use, Uses
from cachectl.client.runtime import Job, Runtime


def uses_django() -> bool:
    return "django.db" in sys.modules and bool(sys.modules["django.conf"].settings.configured)


def _connections() -> list[Any]:
    """Of this thread."""
    return sys.modules["django.db"].connections.all(initialized_only=True) if uses_django() else []


async def _in_djangos_thread(call: Callable[[], Any]) -> Any:
    return await sys.modules["asgiref.sync"].sync_to_async(call)()


async def _where_queries_run(call: Callable[[], None], asynchronous: bool) -> None:
    if not uses_django():
        return
    if asynchronous:
        await _in_djangos_thread(call)
    else:
        call()


async def listen(*, asynchronous: bool) -> None:
    """Before a load: hook the connections that its caller has, and any that it opens."""
    await _where_queries_run(_hook_all, asynchronous)


def _hook_all() -> None:
    from django.db.backends.signals import connection_created

    connection_created.connect(_hook, dispatch_uid=__name__)
    for connection in _connections():
        _hook(connection)


def _hook(connection: Any, **_: Any) -> None:
    if _note_query not in connection.execute_wrappers:
        connection.execute_wrappers.insert(0, _note_query)  # `execute_wrapper` pops the last


def _note_query(execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
    for uses in USES.get():
        _note(uses, context["connection"])
    return execute(sql, params, many, context)


def _note(uses: Uses, connection: Any) -> None:
    if driver := connection.connection:
        uses.add(
            driver, lambda: Use(driver, lambda: _lasts(connection, driver), _in_djangos_thread)
        )


def _lasts(connection: Any, driver: Any) -> bool:
    return connection.connection is driver and is_in_transaction(connection)


async def note_held(uses: Uses, things: list[Any], *, asynchronous: bool) -> None:
    """A row that the loader was given, or a bare connection, can show a write with no query."""
    if uses_django() and any(map(_is_row_or_connection, things)):
        await note_all(uses, asynchronous=asynchronous)


async def note_all(uses: Uses, *, asynchronous: bool) -> None:
    def note_each() -> None:
        for connection in _connections():
            _note(uses, connection)

    await _where_queries_run(note_each, asynchronous)


def _is_row_or_connection(thing: Any) -> bool:
    db = sys.modules["django.db"]
    if thing is db.connection or thing is db.connections:
        return True
    models = sys.modules.get("django.db.models")
    return models is not None and issubclass(type(thing), models.Model)


def is_in_transaction(connection: Any) -> bool:
    """The one that a TestCase wraps each test in stands for committed data."""
    blocks = connection.atomic_blocks
    return not (blocks[-1]._from_testcase if blocks else connection.autocommit)


def is_in_a_test_case(connection: Any) -> bool:
    return any(block._from_testcase for block in connection.atomic_blocks)


def has_open_transaction() -> bool:
    """In this thread."""
    return any(each.connection and is_in_transaction(each) for each in _connections())


async def leaving_no_connection(job: Job, runtime: Runtime) -> None:
    """Django opens a connection for each thread, and closes only those of its requests."""
    try:
        await job
    finally:
        await _where_queries_run(_close_all, runtime.asynchronous)


def _close_all() -> None:
    for each in _connections():
        if each.connection and not each.in_atomic_block:
            each.close()
