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

from cachectl.client.base import NO_COPY, BaseCache, one_id
from cachectl.client.bloom_guard import BloomGuard, GuardedId, NewIds
from cachectl.client.decorator import CachedFunction
from cachectl.client.forms import NotFound
from cachectl.client.keys import checked_key, checked_keys
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.target import AsyncServer
from cachectl.client.writing import AsyncWrittenKeys, Write
from cachectl.errors import CacheUsageError, InvalidationFailed
from cachectl.protocol.settings import Duration

P = ParamSpec("P")
T = TypeVar("T")


class AsyncCache(BaseCache[AsyncServer]):
    """`Cache`, awaited, for one event loop at a time. Each method is described there.

    A load runs in a task of its own, so cancelling one caller leaves the others their value. One
    that uses its caller's database session ends with that caller, and a waiter takes over.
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
        not_found: NotFound = (),
    ) -> T:
        self._enter_loop()
        form = self._form(loader, type, not_found)
        value: T = self._copy_of(key, form, ttl)
        if value is NO_COPY:
            request = self._request(loader, form, ttl, timeout, family, one_id(guard))
            value = await self._core.reader.read_one(checked_key(key), request)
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
        form = self._forms.of_batch(loader, type)
        request = self._request(loader, form, ttl, timeout, family, guard, batch=True)
        return await self._core.reader.read_many(checked_keys(keys), request)

    async def invalidate(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> bool:
        self._enter_loop()
        return await self._invalidate(keys, self._again_s(again_after), guard)

    @contextlib.asynccontextmanager
    async def invalidating(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> AsyncIterator[AsyncWrittenKeys]:
        self._enter_loop()
        again_s, write = self._again_s(again_after), Write()
        marking = self._marking(write, keys, guard)
        evicted = AsyncWrittenKeys(keys, functools.partial(self._marking, write))
        try:
            self._core.marks.begin(write)
            await marking
            yield evicted
            await evicted.settle()
        except BaseException as error:
            try:
                await self._invalidate(evicted, again_s, guard, write)
            except InvalidationFailed as failure:
                error.add_note(f"Also, {failure}")
            raise
        await self._invalidate(evicted, again_s, guard, write)

    def cached(
        self,
        template: str,
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        ignore: Collection[str] = (),
        guard: BloomGuard | None = None,
        not_found: NotFound = (),
        name: str | None = None,
    ) -> Callable[
        [Callable[P, Awaitable[T]]], CachedFunction[P, Coroutine[Any, Any, T], Awaitable[bool]]
    ]:
        recipe_for = self._recipes(template, ttl, type, timeout, ignore, guard, not_found, name)

        def decorate(function: Callable[P, Awaitable[T]]) -> Any:
            recipe = recipe_for(function)
            key_of, varies, ttl_s = recipe.template.key, recipe.template.varies, recipe.ttl_s

            async def read(*args: P.args, **kwargs: P.kwargs) -> Any:
                self._enter_loop()
                key = key_of(args, kwargs)
                form = recipe.form_for(args, kwargs) if varies else recipe.form
                value = self._copy_of(key, form, ttl_s)
                if value is NO_COPY:
                    request = recipe.request(form, args, kwargs)
                    value = await self._core.reader.read_one(checked_key(key), request)
                return value

            return recipe.finish(read, self.invalidate)

        return decorate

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
