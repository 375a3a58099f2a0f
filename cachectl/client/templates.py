"""Builds a key from a template such as `user:{id}` and a call's arguments."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachectl.errors import CacheUsageError, did_you_mean
from cachectl.keynames.templates import key_part, separator_after, split

_ONE_TYPE = (int, str, "int", "str", int | None, str | None, "int | None", "str | None")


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
        self.example_key = "0".join(literals)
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
