"""SQLAlchemy's connections, which announce each statement, and its sessions' identity maps."""

import functools
import importlib
import sys
from typing import Any

from cachectl.client.databases.uses import USES, Use, Uses
from cachectl.client.runtime import STATE_LOCK

_hooked: set[str] = set()


def listen() -> None:
    """Once for the process. Outside a load, each hook only reads a context variable."""
    for module, hook in (("sqlalchemy", _hook_statements), ("sqlalchemy.orm", _hook_identity_maps)):
        if module in sys.modules and module not in _hooked:
            imported = importlib.import_module(module)  # waits for a thread that is importing it
            with STATE_LOCK:
                if module not in _hooked:
                    hook(imported)
                    _hooked.add(module)


def _hook_statements(sqlalchemy: Any) -> None:
    sqlalchemy.event.listen(sqlalchemy.engine.Engine, "before_cursor_execute", _note_statement)


def _note_statement(connection: Any, *_: Any) -> None:
    for uses in USES.get():
        _note(uses, connection)


def _note(uses: Uses, connection: Any) -> None:
    def use() -> Use:
        pooled = connection.connection
        is_asyncpg = connection.dialect.driver == "asyncpg"
        driver = pooled.dbapi_connection if is_asyncpg else pooled.driver_connection
        return Use(driver, lambda: bool(transaction.is_active))

    if transaction := connection.get_transaction():
        uses.add(transaction, use)


def _hook_identity_maps(orm: Any) -> None:
    """A session answers with the rows that it holds, even to a query, and raises no event."""
    identity_map = type(orm.Session().identity_map)
    get = identity_map.get

    @functools.wraps(get)
    def noting_get(rows: Any, key: Any, default: Any = None) -> Any:
        for uses in USES.get():
            if uses.open and key in _held_before(uses, rows):
                uses.private = True
        return get(rows, key, default)

    identity_map.get = noting_get


def _held_before(uses: Uses, rows: Any) -> set[Any]:
    """A session looks for a row before it adds it, so at its first look all are from before."""
    if rows not in uses.held_rows:
        states = rows.all_states()
        uses.held_rows[rows] = {s.key for s in states if s.modified or not s.expired}
    return uses.held_rows[rows]


def note_held(uses: Uses, things: list[Any]) -> None:
    """A row that the loader was given can show its session's writes with no query."""
    for thing in things if "sqlalchemy.orm" in _hooked else ():
        if not hasattr(type(thing), "_sa_class_manager"):
            continue
        state = thing._sa_instance_state
        if state.session is None:
            continue
        uses.private |= state.modified
        # `Session.connection()` would open one, and cannot choose between several binds.
        transaction = state.session.get_transaction()
        for connection, *_ in transaction._connections.values() if transaction else ():
            _note(uses, connection)
