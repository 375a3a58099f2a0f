"""Builds a key from a template such as `user:{id}` and a call's arguments."""

import contextlib
import datetime
import decimal
import enum
import functools
import inspect
import re
import string
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachectl.client.errors import CacheUsageError
from cachectl.errors import did_you_mean

_NUMERAL = re.compile(r"-?(?:\d+(?:\.\d+)?(?:e[+-]?\d+)?|inf|nan)", re.IGNORECASE)
_SEPARATOR = re.compile(r"[^%0-9A-Za-z]")
_SPELLED_OUT = (float, decimal.Decimal, uuid.UUID, datetime.date, datetime.time)
_ONE_TYPE = (int, str, "int", "str", int | None, str | None, "int | None", "str | None")


def _escaped(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode())


def key_part(value: Any, separator: str = ":", *, mixed_types: bool = False) -> str:
    """`value` as text with no colon or `separator`, and different for different values.

    With `mixed_types` the string "7" also differs from the number 7.
    """
    if isinstance(value, enum.Enum):
        value = value.value
    marker = ""
    if isinstance(value, str):
        text = value
        if mixed_types and _NUMERAL.fullmatch(value):
            marker = "%s"
    elif value is None or isinstance(value, bool):
        marker, text = "%", str(value).lower()
    elif isinstance(value, (int, *_SPELLED_OUT)):
        text = str(value)
    elif isinstance(value, bytes):
        marker, text = "%x", value.hex()
    else:
        raise CacheUsageError(
            f"a {type(value).__name__} cannot be part of a key",
            "Name one of its attributes in the template, as in {user.id}.",
        )
    text = text.replace("%", "%25").replace(":", "%3A")
    if separator != ":" and separator in text:
        text = text.replace(separator, _escaped(separator))
    return marker + text


@dataclass(frozen=True, slots=True)
class _Field:
    before: str
    parameter: str
    attributes: tuple[str, ...]
    separator: str
    mixed_types: bool


class KeyTemplate:
    """Every parameter of `function` is in the template or in `ignore`, or calls would collide."""

    def __init__(self, template: str, function: Callable[..., Any], ignore: Collection[str]):
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        literals, paths = split(template)
        self.paths = paths
        self._tail = literals[-1]
        self._fields = []
        for index, path in enumerate(paths):
            name, *attributes = path.split(".")
            if name not in parameters:
                raise CacheUsageError(
                    f"{{{path}}} in the key template '{template}' names no parameter",
                    did_you_mean(name, parameters),
                )
            separator = separator_after(literals, index)
            if not separator:
                raise CacheUsageError(
                    f"the key template '{template}' needs a separator such as ':' after {{{path}}}"
                )
            mixed = not attributes and parameters[name].annotation not in _ONE_TYPE
            field = _Field(literals[index], name, tuple(attributes), separator, mixed)
            self._fields.append(field)
        ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        for name in ignored - parameters.keys():
            raise CacheUsageError(f"'{name}' in ignore= names no parameter")
        for name in parameters:
            if name not in ignored and all(field.parameter != name for field in self._fields):
                raise CacheUsageError(
                    f"the key template '{template}' leaves out the parameter '{name}', "
                    "so different calls would share a key",
                    f"Add {{{name}}}, or pass ignore=['{name}'] if it never changes the result.",
                )
        self.family = "*".join(re.sub(r"[\\*?\[\]]", r"\\\g<0>", text) for text in literals)
        plain = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._positional = tuple(parameters) if plain else None
        self._ignored = [name for name in parameters if name in ignored]

    def with_ignored(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The positional arguments of `key` or `invalidate`, which may leave ignored ones out."""
        names, rest = list(self._signature.parameters), list(args)
        padded: list[Any] = []
        while rest:
            name = names[len(padded)] if len(padded) < len(names) else None
            padded.append(None if name in self._ignored else rest.pop(0))
        readings = {}
        for reading in (padded, args) if len(padded) > len(args) else ():
            with contextlib.suppress(TypeError, AttributeError, CacheUsageError):
                readings[self.key(reading, kwargs)] = reading
        # What can be part of a key is not an instance or a class.
        if len(readings) > 1 and self._ignored not in (["self"], ["cls"]):
            raise CacheUsageError(
                f"cannot tell whether the arguments include '{self._ignored[0]}', which is ignored",
                "Pass them by name.",
            )
        return next(iter(readings.values()), args)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not kwargs and self._positional is not None and len(args) == len(self._positional):
            return dict(zip(self._positional, args, strict=True))
        bound = self._signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def fields(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each of `paths`, for arguments that `key` has accepted."""
        values = self._bind(args, kwargs)
        return {
            path: functools.reduce(getattr, field.attributes, values[field.parameter])
            for path, field in zip(self.paths, self._fields, strict=True)
        }

    def key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Ignored parameters may be missing from the arguments."""
        values, key = self._bind(args, kwargs), ""
        for field in self._fields:
            if field.parameter not in values:
                raise TypeError(f"missing the argument '{field.parameter}', which the key needs")
            value = values[field.parameter]
            for attribute in field.attributes:
                value = getattr(value, attribute)
            if type(value) is int and value >= 0:
                key += f"{field.before}{value}"
            else:
                key += field.before
                key += key_part(value, field.separator, mixed_types=field.mixed_types)
        return key + self._tail


def separator_after(literals: Sequence[str], index: int) -> str | None:
    """The character that a field's value must not hold, or two calls could share a key."""
    found = _SEPARATOR.search(literals[index + 1] if index + 2 < len(literals) else ":")
    return found[0] if found else None


def split(template: str) -> tuple[list[str], list[str]]:
    """The literal texts, and the one fewer fields between them."""
    if not isinstance(template, str) or not template:
        raise CacheUsageError("cached() needs a key template, as in cached('user:{id}', ttl=300)")
    try:
        pieces = list(string.Formatter().parse(template))
    except ValueError as error:
        raise CacheUsageError(f"the key template '{template}' is malformed: {error}") from None
    literals, paths = [""], []
    for literal, path, spec, conversion in pieces:
        literals[-1] += literal
        if spec or conversion:
            raise CacheUsageError(
                f"the key template '{template}' has a format, which can give two values one key"
            )
        if path is not None:
            paths.append(path)
            literals.append("")
    return literals, paths
