"""The parts of the `cached` decorator that do not depend on threads or asyncio."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

from cachectl.client.bloom_guard import BloomGuard, GuardedId
from cachectl.client.codec import Decoder, Values, return_type
from cachectl.client.templates import KeyTemplate
from cachectl.errors import CacheUsageError, did_you_mean

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Done_co = TypeVar("Done_co", bool, Awaitable[bool], covariant=True)


class CachedFunction(Protocol[P, R_co, Done_co]):
    """`key` and `invalidate` take the function's arguments; ignored ones may be left out."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def key(self, *args: Any, **kwargs: Any) -> str: ...
    def invalidate(self, *args: Any, **kwargs: Any) -> Done_co: ...

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> "CachedFunction[..., R_co, Done_co]": ...


class Recipe:
    """How one decorated function's calls become keys, and its stored values results."""

    def __init__(
        self,
        function: Callable[..., Any],
        template: str,
        ignore: Collection[str],
        type: Any,
        values: Values,
        guard: BloomGuard | None,
        asynchronous: bool,
    ) -> None:
        if inspect.iscoroutinefunction(function) != asynchronous:
            raise CacheUsageError(
                "Cache.cached takes a plain function, and AsyncCache.cached an async one"
            )
        self.template = KeyTemplate(template, function, ignore)
        self._guard = guard
        if guard is not None:
            _check_guard(guard, self.template.paths)
        self._function = function
        self._type = type
        self._values = values
        # Refuse an impossible type now, unless it is defined further down the module.
        with contextlib.suppress(NameError):
            values.decoder(return_type(function) if type is None else type)

    @cached_property
    def decode(self) -> Decoder:
        if self._type is None:
            return self._values.decoder_for(self._function)
        return self._values.decoder(self._type)

    def new_ids(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[GuardedId]:
        guard = self._guard
        return [guard.id_among(self.template.fields(args, kwargs))] if guard else []

    def id_of(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Callable[[str], GuardedId] | None:
        return (lambda _: self.new_ids(args, kwargs)[0]) if self._guard else None

    def finish(self, wrapper: Any, invalidate: Callable[..., Any]) -> Any:
        full, key = self.template.with_ignored, self.template.key
        wrapper.key = lambda *args, **kwargs: key(full(args, kwargs), kwargs)
        wrapper.invalidate = lambda *args, **kwargs: invalidate(*full(args, kwargs), **kwargs)
        return wrapper


def _check_guard(guard: BloomGuard, fields: list[str]) -> None:
    if not isinstance(guard, BloomGuard):
        raise CacheUsageError("guard= takes a BloomGuard, as in guard=BloomGuard('users')")
    if not fields:
        raise CacheUsageError("a guarded function's key template needs a field, as in user:{id}")
    for name in guard.by:
        if name not in fields:
            raise CacheUsageError(
                f"'{name}' in by= is not a field of the key template", did_you_mean(name, fields)
            )
