"""The cache for asyncio."""

import asyncio
import contextlib
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from cachectl.client.base import NO_COPY, BaseCache, one_id
from cachectl.client.core import Core
from cachectl.client.counters.handles import AsyncCounter
from cachectl.client.counters.sums import CounterSpec, Flush, Sums
from cachectl.client.decorator import CachedFunction
from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId, NewIds
from cachectl.client.keys.given import checked_key, checked_keys
from cachectl.client.storage.tags import listed_tags, tag_keys
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.target import AsyncServer
from cachectl.client.values.not_found import NotFound
from cachectl.client.writes.writing import AsyncWrittenKeys, Write, WrittenEntry
from cachectl.errors import CacheUsageError, InvalidationFailed
from cachectl.protocol.settings import Duration, SettingChanges

P = ParamSpec("P")
T = TypeVar("T")


class AsyncCache(BaseCache[AsyncServer]):
    """`Cache`, awaited, for one event loop at a time. Each method is described there.

    A load runs in a task of its own, so cancelling one caller leaves the others their value. One
    that uses its caller's database session ends with that caller, and a waiter takes over.
    """

    _asynchronous = True
    _OVERRIDDEN = (*BaseCache._OVERRIDDEN, "_loop")
    _loop: asyncio.AbstractEventLoop | None = None

    async def __aenter__(self) -> Self:
        self._enter_loop()
        if self._counters:
            self._running_core()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._enter_loop()
        await self._close()
        if not self._core.launched:
            self._loop = None

    def override(self, server: AsyncServer, **changes: Unpack[SettingChanges]) -> "_Override":
        """For `async with`, or for `with` around code that runs its own loop."""
        return _Override(self, self._overridden(server, changes))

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
        tags: Iterable[str] = (),
        not_found: NotFound = (),
    ) -> T:
        self._enter_loop()
        form = self._form(loader, type, not_found)
        tagged = tag_keys(tags) if tags else ()
        value: T = self._copy_of(key, form, ttl, tagged)
        if value is NO_COPY:
            request = self._request(loader, form, ttl, timeout, family, one_id(guard), tagged)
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
        tags: Iterable[str] = (),
    ) -> dict[str, T | None]:
        self._enter_loop()
        form = self._forms.of_batch(loader, type)
        request = self._request(loader, form, ttl, timeout, family, guard, tag_keys(tags), True)
        return await self._core.reader.read_many(checked_keys(keys), request)

    async def invalidate(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> bool:
        return await self._invalidate(keys, self._again_s(again_after), guard)

    async def invalidate_tags(self, *tags: str, again_after: Duration | None = None) -> bool:
        return await self._invalidate((), self._again_s(again_after), None, tags=tags)

    def invalidating(
        self,
        *keys: str,
        tags: Iterable[str] = (),
        again_after: Duration | None = None,
        guard: NewIds = None,
    ) -> contextlib.AbstractAsyncContextManager[AsyncWrittenKeys]:
        return self._block(Write(), keys, listed_tags(tags), self._again_s(again_after), guard)

    @contextlib.asynccontextmanager
    async def writing(
        self,
        key: str,
        ttl: Duration,
        *,
        type: Any = None,
        tags: Iterable[str] = (),
        guard: NewIds = None,
    ) -> AsyncIterator[WrittenEntry]:
        write, entry = Write(), WrittenEntry()
        async with self._block(write, [key], [], self._again_s(None), guard):
            store = await self._storing(write, key, ttl, type, tags)
            yield entry
            await store(entry)

    @contextlib.asynccontextmanager
    async def _block(
        self, write: Write, keys: Sequence[str], tags: list[str], again_s: float, guard: NewIds
    ) -> AsyncIterator[AsyncWrittenKeys]:
        marking = self._marking(write, keys, tags, guard)
        marks = self._core.marks
        evicted = AsyncWrittenKeys(
            keys, lambda added: marks.mark(write, self._checked_eviction(added, (), None))
        )
        try:
            write.begin()
            await marking
            yield evicted
            await evicted.settle()
        except BaseException as error:
            try:
                await self._invalidate(evicted, again_s, guard, write, tags)
            except InvalidationFailed as failure:
                error.add_note(f"Also, {failure}")
            raise
        await self._invalidate(evicted, again_s, guard, write, tags)

    def counter(self, name: str, flush: Flush, every: Duration = 5) -> AsyncCounter:
        """`flush` is an async function. The counter starts with the cache's first call."""
        sums = self._counter(name, flush, every)
        return AsyncCounter(sums, self._settings.load_timeout, self._call_on_loop)

    def _call_on_loop(self, call: Callable[[], None]) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            if not (self._loop and self._loop.is_running()):
                raise CacheUsageError(
                    "this AsyncCache has no running event loop", "Open it with `async with cache`."
                ) from None
            self._loop.call_soon_threadsafe(call)
        else:
            call()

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
        tags: Iterable[str] = (),
    ) -> Callable[
        [Callable[P, Awaitable[T]]], CachedFunction[P, Coroutine[Any, Any, T], Awaitable[bool]]
    ]:
        recipe_for = self._recipes(
            template, ttl, type, timeout, ignore, guard, not_found, name, tags
        )

        def decorate(function: Callable[P, Awaitable[T]]) -> Any:
            recipe = recipe_for(function)
            key_of, varies, ttl_s = recipe.template.key, recipe.template.varies, recipe.ttl_s

            async def read(*args: P.args, **kwargs: P.kwargs) -> Any:
                self._enter_loop()
                if recipe.plain_id and not kwargs and self._turns_away(recipe, args):
                    return None
                key = key_of(args, kwargs)
                form = recipe.form_for(args, kwargs) if varies else recipe.form
                tagged = recipe.tags_of(args, kwargs) if recipe.tags else ()
                value = self._copy_of(key, form, ttl_s, tagged)
                if value is NO_COPY:
                    request = recipe.request(form, tagged, args, kwargs)
                    value = await self._core.reader.read_one(checked_key(key), request)
                return value

            return recipe.finish(read, self.invalidate)

        return decorate

    def _running_core(self) -> Core:
        self._enter_loop()
        return super()._running_core()

    def _sums(self, spec: CounterSpec) -> Sums:
        self._enter_loop()
        return super()._sums(spec)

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


class _Override:
    def __init__(self, cache: AsyncCache, swap: contextlib.AbstractContextManager[None]) -> None:
        self._cache, self._swap = cache, swap

    def __enter__(self) -> AsyncCache:
        self._swap.__enter__()
        self._cache._loop = None
        return self._cache

    def __exit__(self, *_: object) -> None:
        loop, core = self._cache._loop, self._cache._core
        self._swap.__exit__(None, None, None)
        if loop and not loop.is_closed():
            loop.call_soon_threadsafe(core.stop.set)

    async def __aenter__(self) -> AsyncCache:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._cache.close()
        finally:
            self.__exit__()
