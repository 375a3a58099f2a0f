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

from cachectl.client.base import BaseCache, one_id
from cachectl.client.cores import NO_COPY
from cachectl.client.counters.handles import AsyncCounter
from cachectl.client.counters.sums import Flush
from cachectl.client.decorator import CachedFunction
from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId, NewIds
from cachectl.client.keys.context import Context
from cachectl.client.keys.given import checked_key, spec_for
from cachectl.client.reads.request import Spec
from cachectl.client.storage.tags import listed_tags, tag_keys
from cachectl.client.transport.target import AsyncServer
from cachectl.client.values.not_found import NotFound
from cachectl.client.writes.writing import AsyncWrittenKeys, Write, WrittenEntry
from cachectl.errors import CacheUsageError, InvalidationFailed, NoKey
from cachectl.protocol.settings import Duration, SettingChanges

P = ParamSpec("P")
T = TypeVar("T")


class AsyncCache(BaseCache[AsyncServer]):
    """`Cache`, awaited. Each method is described there.

    Each event loop that uses it has its own connections and copies. A loader runs in its caller's
    task; if that is cancelled, a waiter takes over.
    """

    _asynchronous = True

    async def __aenter__(self) -> Self:
        core = self._cores.here()
        if self._counters:
            core.launch()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """For this event loop. Another loop's share is closed there, or when that loop ends."""
        await self._cores.close()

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
        form = self._forms.of_call(loader, type, not_found)
        tagged = tag_keys(tags, self._settings.prefix) if tags else ()
        value: T = self._cores.copy_of(key, form, ttl, tagged) if key.__class__ is str else NO_COPY
        if value is NO_COPY:
            spec = Spec(form, tagged, family, None if guard is None else one_id(guard))
            if key.__class__ is not str:
                spec = spec_for(key, spec, self._settings.prefix)
            request = self._request(loader, spec, ttl, timeout)
            value = await self._cores.here().reader.read_one(checked_key(key), request)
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
        spec = Spec(
            self._forms.of_batch(loader, type), tag_keys(tags, self._settings.prefix), family, guard
        )
        return await self._read_many(keys, loader, spec, ttl, timeout)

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

    def counter(
        self, name: str, flush: Flush, every: Duration = 5, *, buffered: bool = False
    ) -> AsyncCounter:
        """`flush` is an async function. The counter starts with the cache's first call."""
        sums = self._counter(name, flush, every, buffered)
        return AsyncCounter(sums, self._settings.load_timeout, self._call_on_loop)

    def _call_on_loop(self, call: Callable[[], object]) -> None:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            running = [loop for loop in self._cores.of_this_process() if loop and loop.is_running()]
            if not running:
                raise CacheUsageError(
                    "this AsyncCache has no running event loop", "Open it with `async with cache`."
                ) from None
            running[0].call_soon_threadsafe(call)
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
        background_refresh: bool | None = None,
        context: Context | None = None,
    ) -> Callable[
        [Callable[P, Awaitable[T]]], CachedFunction[P, Coroutine[Any, Any, T], Awaitable[bool]]
    ]:
        recipe_for = self._recipes(
            template,
            ttl,
            type,
            timeout,
            ignore,
            guard,
            not_found,
            name,
            tags,
            background_refresh,
            context,
        )

        def decorate(function: Callable[P, Awaitable[T]]) -> Any:
            recipe = recipe_for(function)
            key_of, is_plain, ttl_s = recipe.template.key, recipe.is_plain, recipe.ttl_s
            has_context = recipe.has_context

            async def read(*args: P.args, **kwargs: P.kwargs) -> Any:
                if recipe.plain_id and not kwargs and self._turns_away(recipe, args):
                    return None
                try:
                    named = recipe.with_context(kwargs) if has_context else kwargs
                    key = key_of(args, named)
                    form, tagged = (
                        (recipe.form, ())
                        if is_plain
                        else recipe.form_and_tags(args, named, self._settings.prefix)
                    )
                    value = self._cores.copy_of(key, form, ttl_s, tagged)
                    if value is not NO_COPY:
                        return value
                    request = recipe.request(form, tagged, args, named)
                    reading = self._cores.here().reader.read_one(checked_key(key), request)
                except NoKey as why:
                    reading = self._without_a_key(recipe, args, kwargs, why)
                return await reading

            return recipe.finish(read, self.invalidate)

        return decorate


class _Override:
    def __init__(self, cache: AsyncCache, swap: contextlib.AbstractContextManager[None]) -> None:
        self._cache, self._swap = cache, swap

    def __enter__(self) -> AsyncCache:
        self._swap.__enter__()
        return self._cache

    def __exit__(self, *_: object) -> None:
        cores = self._cache._cores.of_this_process()
        self._swap.__exit__(None, None, None)
        for loop, core in cores.items():
            if loop and not loop.is_closed():
                loop.call_soon_threadsafe(core.stop.set)

    async def __aenter__(self) -> AsyncCache:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        try:
            await self._cache.close()
        finally:
            self.__exit__()
