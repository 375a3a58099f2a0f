"""Finds the database sessions that a loader can reach, by the names that its code mentions.

It reads attributes as they are stored, so that no property runs and nothing connects.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_LIBRARIES = ("sqlalchemy", "psycopg", "psycopg2", "asyncpg", "sqlite3")
_SESSIONS = {
    *("Session", "AsyncSession", "scoped_session", "async_scoped_session"),
    *("Connection", "AsyncConnection", "PoolConnectionProxy", "connection"),
    *("Cursor", "AsyncCursor", "cursor"),
}
_NOT_ENTERED = {*_LIBRARIES, *sys.stdlib_module_names, "psycopg_pool", "django", "cachectl.client"}
_DATA = {type(None), bool, int, float, str, bytes}
_HAVE_A_SESSION = ("InstanceState", "Query", "AppenderQuery")
_MEMO = type(functools.cache(print))
_ROUNDS, _MOST_OBJECTS, _FIRST_MEMBERS = 6, 300, 32


def _package(module: str | None) -> str:
    name = module or ""
    return "cachectl.client" if name.startswith("cachectl.client") else name.partition(".")[0]


def library_of(thing: object) -> str | None:
    """If it is a session, a connection or a cursor."""
    cls: type = type(thing)
    return _library(cls)


@functools.lru_cache(maxsize=1024)
def _library(cls: type) -> str | None:
    found = (_package(base.__module__) for base in cls.__mro__ if base.__name__ in _SESSIONS)
    return next((package for package in found if package in _LIBRARIES), None)


@functools.lru_cache(maxsize=4096)
def _mentioned(code: CodeType) -> frozenset[str]:
    inner = (_mentioned(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
    return frozenset(code.co_names).union(texts, *inner)


def _held_by(thing: Any, names: set[str]) -> Iterator[Any]:
    """Adds to `names` what the code that it meets mentions."""
    cls = type(thing)
    if issubclass(cls, functools.partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif cls is MethodType:
        yield from (thing.__func__, thing.__self__)
    elif cls is FunctionType:
        yield vars(thing).get("__wrapped__")
        scope = thing.__globals__
        if _package(scope.get("__name__")) not in _NOT_ENTERED:
            names |= (mentioned := _mentioned(thing.__code__))
            yield from (scope[name] for name in mentioned if name in scope)
            yield from (sys.modules.get(name) for name in thing.__code__.co_names)  # its imports
            yield from (*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values())
            yield from map(_contents, thing.__closure__ or ())
    elif cls in (property, functools.cached_property):
        yield thing.fget if cls is property else thing.func
    elif cls is _MEMO:
        yield thing.__wrapped__
        takes_nothing = not getattr(thing.__wrapped__, "__code__", _held_by.__code__).co_argcount
        yield thing() if takes_nothing and thing.cache_info().currsize else None
    elif cls in (staticmethod, classmethod):
        yield thing.__func__
    elif cls is contextvars.ContextVar:
        yield thing.get(None)
    elif cls is dict:
        yield from (thing[name] for name in [*names] if name in thing)
        if "__name__" not in thing:  # a module's are reached by name alone
            yield from filter(library_of, [*islice(thing.values(), _FIRST_MEMBERS)])
    elif cls in (list, tuple, set, frozenset):
        yield from filter(library_of, [*islice(thing, _FIRST_MEMBERS)])
    elif cls.__name__ == "LocalProxy" and _package(cls.__module__) == "werkzeug":
        with contextlib.suppress(RuntimeError):  # outside a request
            yield thing._get_current_object()
    elif issubclass(cls, threading.local) or cls is ModuleType:
        yield vars(thing)
    elif cls.__name__ in _HAVE_A_SESSION and _package(cls.__module__) == "sqlalchemy":
        yield thing.session
    elif cls.__module__ in ("types", "builtins") or _package(cls.__module__) not in _NOT_ENTERED:
        known = (vars(base) for base in (thing if issubclass(cls, type) else cls).__mro__[:-1])
        stored = [_own_attributes(thing), *known]
        yield from (each[name] for name in [*names] for each in stored if name in each)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _own_attributes(thing: Any) -> Any:
    try:
        return object.__getattribute__(thing, "__dict__")
    except AttributeError:
        slots = getattr(type(thing), "__slots__", ())
        return {name: getattr(thing, name, None) for name in slots}


def sessions_of(loader: Any) -> list[Any]:
    if not any(name in sys.modules for name in _LIBRARIES):
        return []
    names = {"__call__", "__getattr__", "_sa_instance_state"}
    reached: dict[int, Any] = {id(loader): loader}
    sessions = []
    for _ in range(_ROUNDS):
        before, queue = len(names), [*reached.values()]
        for thing in queue:
            for held in () if library_of(thing) else _held_by(thing, names):
                if type(held) in _DATA or id(held) in reached:
                    continue
                if library_of(held):
                    sessions.append(held)
                elif len(reached) >= _MOST_OBJECTS:
                    continue
                reached[id(held)] = held
                queue.append(held)
        if len(names) == before:
            break
    return sessions
