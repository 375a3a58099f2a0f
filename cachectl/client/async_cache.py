"""The cache for asyncio."""

import asyncio
import contextlib
import functools
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Mapping,
)
from typing import Any, ParamSpec, Self, TypeVar

from cachectl.client.base import NO_COPY, BaseCache, checked_keys, one_id
from cachectl.client.bloom_guard import BloomGuard, GuardedId, NewIds, checked_ids
from cachectl.client.codec import Decoder
from cachectl.client.decorator import CachedFunction, Recipe
from cachectl.client.reading import Request
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.target import AsyncServer
from cachectl.errors import CacheUsageError, InvalidationFailed
from cachectl.protocol.settings import Duration, seconds

P = ParamSpec("P")
T = TypeVar("T")


class AsyncCache(BaseCache[AsyncServer]):
    """`Cache`, awaited, for one event loop at a time. Each method is described there.

    A load runs in a task of its own, so cancelling one caller leaves the others their value.
    """

    _asynchronous = True
    _loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._enter_loop()
        await self._core.close()

    async def check(self) -> None:
        await self._check()

    async def get_or_load(
        self,
        key: str,
        loader: Callable[[], Awaitable[T]],
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        family: str | None = None,
        guard: GuardedId | None = None,
    ) -> T:
        values = self._values
        decode = values.decoder_for(loader) if type is None else values.decoder(type)
        value: T = await self._get(key, loader, ttl, decode, timeout, family, False, one_id(guard))
        return value

    async def get_or_load_many(
        self,
        keys: Iterable[str],
        loader: Callable[[list[str]], Awaitable[Mapping[str, T]]],
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        family: str | None = None,
        guard: Callable[[str], GuardedId] | None = None,
    ) -> dict[str, T | None]:
        self._enter_loop()
        decode = self._values.decoder_for_batch(loader, type)
        request = Request.checked(
            self._settings, loader, ttl, decode, timeout, family, guard, batch=True
        )
        return await self._core.reader.read_many(checked_keys(keys), request)

    async def invalidate(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> bool:
        self._enter_loop()
        return await self._invalidate(
            checked_keys(keys), self._again_s(again_after), ids=checked_ids(guard)
        )

    @contextlib.asynccontextmanager
    async def invalidating(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> AsyncIterator[list[str]]:
        evicted, again_s = checked_keys(keys), self._again_s(again_after)
        checked_ids(guard)
        try:
            yield evicted
        except BaseException as error:
            try:
                await self.invalidate(*evicted, again_after=again_s, guard=guard)
            except InvalidationFailed as failure:
                error.add_note(f"Also, {failure}")
            raise
        await self.invalidate(*evicted, again_after=again_s, guard=guard)

    def cached(
        self,
        template: str,
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        ignore: Collection[str] = (),
        guard: BloomGuard | None = None,
    ) -> Callable[
        [Callable[P, Awaitable[T]]], CachedFunction[P, Coroutine[Any, Any, T], Awaitable[bool]]
    ]:
        ttl_s = seconds("ttl", ttl)
        timeout_s = None if timeout is None else seconds("timeout", timeout)

        def decorate(function: Callable[P, Awaitable[T]]) -> Any:
            recipe = Recipe(
                function, template, ignore, type, self._values, guard, asynchronous=True
            )
            key_of, family = recipe.template.key, recipe.template.family
            self._example_keys.add(recipe.template.example_key)

            @functools.wraps(function)
            async def read(*args: P.args, **kwargs: P.kwargs) -> Any:
                key, loader = key_of(args, kwargs), functools.partial(function, *args, **kwargs)
                id_of = recipe.id_of(args, kwargs)
                return await self._get(
                    key, loader, ttl_s, recipe.decode, timeout_s, family, bool(ignore), id_of
                )

            async def invalidate(*args: Any, **kwargs: Any) -> bool:
                self._enter_loop()
                keys, ids = checked_keys([key_of(args, kwargs)]), recipe.new_ids(args, kwargs)
                return await self._invalidate(keys, self._again_s(None), family, ids)

            return recipe.finish(read, invalidate)

        return decorate

    async def _get(
        self,
        key: str,
        loader: Callable[[], Any],
        ttl: Duration,
        decode: Decoder,
        timeout: Duration | None,
        family: str | None,
        borrows: bool,
        id_of: Callable[[str], GuardedId] | None,
    ) -> Any:
        self._enter_loop()
        value = self._copy_of(key, decode, ttl)
        if value is NO_COPY:
            request = Request.checked(
                self._settings, loader, ttl, decode, timeout, family, id_of, borrows=borrows
            )
            value = (await self._core.reader.read(checked_keys([key]), request))[key]
        return value

    def _enter_loop(self) -> None:
        """A module's cache can outlive a loop, as it does in a test suite."""
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop is not None:
            if self._loop.is_running():
                raise CacheUsageError(
                    "this AsyncCache is in use on another event loop",
                    "Give each loop its own, with clone().",
                )
            self._replace_core(self._core.telemetry)
        self._loop = loop

    def _replace_core(self, telemetry: Telemetry) -> None:
        super()._replace_core(telemetry)
        self._loop = None
