"""The exceptions that mean "no such row", as they are stored and raised again."""

import contextlib
import datetime
import decimal
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from cachectl.client.values.round_trip import repairs_for
from cachectl.errors import CacheUsageError

NotFound = type[Exception] | tuple[type[Exception], ...]

_SCALARS = (uuid.UUID, decimal.Decimal, datetime.date, datetime.datetime, bytes, tuple)
_BY_NAME = {cls.__name__: cls for cls in _SCALARS}


def checked_not_found(given: object) -> tuple[type[Exception], ...]:
    classes: tuple[Any, ...] = (*given,) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(c, type) and issubclass(c, Exception) for c in classes):
        raise CacheUsageError("not_found= takes an exception class, or a tuple of them")
    if Exception in classes:
        raise CacheUsageError("not_found=Exception would cache every failure", "Name a subclass.")
    return classes


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _with_subclasses(classes: Iterable[type[Exception]]) -> Iterator[type[Exception]]:
    for cls in classes:
        yield cls
        yield from _with_subclasses(cls.__subclasses__())


def _state(error: Exception) -> tuple[Any, dict[str, Any]]:
    # An OSError's file name is not among its `args`.
    return error.__reduce__()[1] if isinstance(error, OSError) else error.args, vars(error)


def encode(error: Exception) -> bytes:
    arguments, attributes = _state(error)
    typed = [(type(each).__name__, each) for each in (*arguments, *attributes.values())]
    return msgspec.json.encode([_name(type(error)), list(attributes), typed])


def encode_bare(cls: type[Exception]) -> bytes:
    return msgspec.json.encode([_name(cls), [], []])


def decode(payload: bytes, declared: Iterable[type[Exception]]) -> Exception:
    name, attributes, typed = msgspec.json.decode(payload)
    values = [msgspec.convert(value, _BY_NAME.get(kind, Any)) for kind, value in typed]
    arguments = tuple(values[: len(values) - len(attributes)])
    (cls, *_) = (cls for cls in _with_subclasses(declared) if _name(cls) == name)
    error = cls.__new__(cls, *arguments)  # its constructor may want other arguments
    (OSError if isinstance(error, OSError) else BaseException).__init__(error, *arguments)
    vars(error).update(zip(attributes, values[len(arguments) :], strict=True))
    return error


def fits(error: Exception) -> bool:
    """Whether it would come back the same. One that would not is raised as it is, uncached."""
    with contextlib.suppress(Exception):
        if not repairs_for(_state(error), _state(decode(encode(error), [type(error)]))):
            return True
    return False
