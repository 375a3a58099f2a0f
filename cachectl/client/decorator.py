"""The parts of the `cached` decorator that do not depend on threads or asyncio."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Collection
from functools import cached_property
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

from cachectl.client.codec import Decoder, Values, return_type
from cachectl.client.errors import CacheUsageError
from cachectl.client.templates import KeyTemplate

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
        asynchronous: bool,
    ) -> None:
        if inspect.iscoroutinefunction(function) != asynchronous:
            raise CacheUsageError(
                "Cache.cached takes a plain function, and AsyncCache.cached an async one"
            )
        self.template = KeyTemplate(template, function, ignore)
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

    def finish(self, wrapper: Any, invalidate: Callable[..., Any]) -> Any:
        wrapper.key = lambda *args, **kwargs: self.template.key(args, kwargs)
        wrapper.invalidate = invalidate
        return wrapper
