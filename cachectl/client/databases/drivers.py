"""Bare drivers announce nothing, so their connections are looked for in what a loader holds.

It reads attributes as they are stored, so that none of the application's code runs.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from cachectl.client.databases.uses import Use, Uses

DRIVERS = ("psycopg", "psycopg2", "asyncpg", "sqlite3")
_CONNECTIONS = {"Connection", "AsyncConnection", "PoolConnectionProxy", "connection"}
_CURSORS = {"Cursor", "AsyncCursor", "cursor"}
# Their objects hold connections that are not the loader's, or that announce themselves.
_NOT_ENTERED = {*DRIVERS, "psycopg_pool", "sqlalchemy", "cachectl"}
_DATA = {type(None), bool, int, float, str, bytes}
_MOST_MEMBERS = 64


def held_by(loader: Any) -> list[Any]:
    """What it is given or names, and what each of those holds itself."""
    given = _members(loader)
    return [*given, *(member for each in given for member in _members(each))]


def _members(thing: Any) -> list[Any]:
    return [each for each in _stored_in(thing) if type(each) not in _DATA]


def _stored_in(thing: Any) -> Iterable[Any]:
    cls = type(thing)
    if issubclass(cls, functools.partial):
        return [*_stored_in(thing.func), *thing.args, *thing.keywords.values()]
    if cls is MethodType:
        return [*_stored_in(thing.__func__), thing.__self__]
    if cls is FunctionType:
        return _named_by(thing)
    if cls is ContextVar:
        return [thing.get(None)]
    if cls in (dict, list, tuple):
        return list(islice(thing.values() if cls is dict else thing, _MOST_MEMBERS))
    if (flask := sys.modules.get("flask")) and thing is flask.g:
        return _stored_in(vars(thing._get_current_object())) if flask.has_app_context() else []
    if issubclass(cls, threading.local):
        return _stored_in(vars(thing))
    if cls is not ModuleType and _package(cls) not in _NOT_ENTERED:
        with contextlib.suppress(AttributeError):
            return _stored_in(object.__getattribute__(thing, "__dict__"))
    return []


def _named_by(function: FunctionType) -> list[Any]:
    """Its defaults, the variables of enclosing functions, and the globals that it names."""
    while type(wrapped := vars(function).get("__wrapped__")) is FunctionType:
        function = wrapped
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is not assigned yet
            found.append(cell.cell_contents)
    names = function.__code__.co_names
    named = [function.__globals__.get(name) for name in names]
    modules = [vars(each) for each in named if type(each) is ModuleType]
    return [*found, *named, *(module.get(name) for module in modules for name in names)]


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _driver_class_names(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if _package(base) in DRIVERS)


def note_held(uses: Uses, things: list[Any]) -> None:
    for thing in things:
        cls: type = type(thing)
        if names := _driver_class_names(cls):
            if names & _CONNECTIONS:
                _note(uses, thing)
            elif names & _CURSORS and hasattr(thing, "connection"):
                _note(uses, thing.connection)


def _note(uses: Uses, connection: Any) -> None:
    uses.add(connection, lambda: Use(connection, lambda: True))
