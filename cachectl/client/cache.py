"""The cache for threaded code."""

import atexit
import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from cachectl.client.base import LIVE_CACHES, BaseCache, one_id
from cachectl.client.cores import NO_COPY
from cachectl.client.counters.handles import Counter
from cachectl.client.counters.sums import Flush
from cachectl.client.decorator import CachedFunction
from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId, NewIds
from cachectl.client.keys.context import Context
from cachectl.client.keys.given import checked_key, spec_for
from cachectl.client.reads.request import Spec
from cachectl.client.runtime import run_blocking
from cachectl.client.storage.tags import listed_tags, tag_keys
from cachectl.client.transport.target import Server
from cachectl.client.values.not_found import NotFound
from cachectl.client.writes.writing import Write, WrittenEntry, WrittenKeys
from cachectl.errors import CacheUsageError, InvalidationFailed, NoKey
from cachectl.protocol.settings import Duration, SettingChanges

P = ParamSpec("P")
T = TypeVar("T")


class Cache(BaseCache[Server]):
    """A Redis cache in front of slow loaders, safe to share between threads and across a fork.

    `server` is a URL, or a client whose address and login are copied. `settings` are the fields
    of `Settings`. Nothing connects until the first call.
    """

    _asynchronous = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Send outstanding evictions and counts, then end the cache's threads and connections.

        The next call opens it again.
        """
        run_blocking(self._cores.close())

    @contextlib.contextmanager
    def override(self, server: Server, **changes: Unpack[SettingChanges]) -> Iterator[Self]:
        """For tests: within the block, this cache and its functions use another server."""
        with self._overridden(server, changes), self:
            yield self

    def check(self) -> None:
        """For start-up: raises `SetupError` or `RedisUnavailable` with the cause, if there is one.

        It leaves no key, thread or connection behind, so it can run before a fork.
        """
        run_blocking(self._check())

    def get_or_load(
        self,
        key: str,
        loader: Callable[[], T],
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        family: str | None = None,
        guard: GuardedId | None = None,
        tags: Iterable[str] = (),
        not_found: NotFound = (),
    ) -> T:
        """The cached value, or else the loader's, which is stored. None means "not found".

        Values are decoded as `type`, by default the loader's return annotation. `timeout` bounds
        the wait for another caller's load. `family` names the key's group in the statistics.
        With `guard=users.id(7)`, a miss returns None without a load if that filter lacks the id.
        `not_found` names the exceptions that mean "no such row"; they are cached as None is.
        """
        form = self._forms.of_call(loader, type, not_found)
        tagged = tag_keys(tags, self._settings.prefix) if tags else ()
        value: T = self._cores.copy_of(key, form, ttl, tagged) if key.__class__ is str else NO_COPY
        if value is NO_COPY:
            spec = Spec(form, tagged, family, None if guard is None else one_id(guard))
            if key.__class__ is not str:
                spec = spec_for(key, spec, self._settings.prefix)
            request = self._request(loader, spec, ttl, timeout)
            value = run_blocking(self._cores.here().reader.read_one(checked_key(key), request))
        return value

    def get_or_load_many(
        self,
        keys: Iterable[str],
        loader: Callable[[list[str]], Mapping[str, T]],
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        family: str | None = None,
        guard: Callable[[str], GuardedId] | None = None,
        tags: Iterable[str] = (),
    ) -> dict[str, T | None]:
        """A value for each key. The loader gets the missing keys and leaves out those not found."""
        spec = Spec(
            self._forms.of_batch(loader, type), tag_keys(tags, self._settings.prefix), family, guard
        )
        return run_blocking(self._read_many(keys, loader, spec, ttl, timeout))

    def invalidate(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> bool:
        """Evict the keys and refuse loads under way. Call it after the database commit.

        `again_after` evicts once more later, for loaders that read a lagging replica. An eviction
        that Redis does not confirm is queued, and raises `InvalidationFailed` or returns False.
        `guard=users.id(7)`, or a list of such, first adds the ids of new rows to their filters.
        """
        return run_blocking(self._invalidate(keys, self._again_s(again_after), guard))

    def invalidate_tags(self, *tags: str, again_after: Duration | None = None) -> bool:
        """Make every entry with one of the tags a miss, however many there are."""
        return run_blocking(self._invalidate((), self._again_s(again_after), None, tags=tags))

    def invalidating(
        self,
        *keys: str,
        tags: Iterable[str] = (),
        again_after: Duration | None = None,
        guard: NewIds = None,
    ) -> contextlib.AbstractContextManager[list[str]]:
        """Keep the keys out of the cache from now until the block has ended, however it ends.

        Put it around the transaction, and append further keys to the list before the commit.
        """
        return self._block(Write(), keys, listed_tags(tags), self._again_s(again_after), guard)

    @contextlib.contextmanager
    def writing(
        self,
        key: str,
        ttl: Duration,
        *,
        type: Any = None,
        tags: Iterable[str] = (),
        guard: NewIds = None,
    ) -> Iterator[WrittenEntry]:
        """`invalidating`, which ends by storing `value`, unless another writer overlapped."""
        write, entry = Write(), WrittenEntry()
        with self._block(write, [key], [], self._again_s(None), guard):
            store = run_blocking(self._storing(write, key, ttl, type, tags))
            yield entry
            run_blocking(store(entry))

    @contextlib.contextmanager
    def _block(
        self, write: Write, keys: Sequence[str], tags: list[str], again_s: float, guard: NewIds
    ) -> Iterator[list[str]]:
        marking = self._marking(write, keys, tags, guard)
        evicted = WrittenKeys(keys, lambda added: run_blocking(self._marking(write, added)))
        try:
            write.begin()
            run_blocking(marking)
            yield evicted
        except BaseException as error:  # the write may have committed all the same
            try:
                run_blocking(self._invalidate(evicted, again_s, guard, write, tags))
            except InvalidationFailed as failure:
                error.add_note(f"Also, {failure}")
            raise
        run_blocking(self._invalidate(evicted, again_s, guard, write, tags))

    def counter(
        self, name: str, flush: Flush, every: Duration = 5, *, buffered: bool = False
    ) -> Counter:
        """Sums for `flush(batch_id, totals)`, which gets each batch at least once.

        If `buffered`, an add waits in the process for up to 0.1 s, and asks Redis nothing.
        """
        if inspect.iscoroutinefunction(flush):
            raise CacheUsageError("the flush function is asynchronous", "Use AsyncCache.")
        sums = self._counter(name, flush, every, buffered)
        sums()
        return Counter(sums, self._settings.load_timeout)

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
    ) -> Callable[[Callable[P, T]], CachedFunction[P, T, bool]]:
        """Cache a function under keys such as `user:{id}`, decoded as its return annotation.

        Functions share entries only if they have the same `name`, by default their own. With
        `background_refresh`, an early refresh runs in a thread of its own, and nobody waits for it.
        `context={"tenant": current_tenant}` gives the template a field that is no argument.
        """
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

        def decorate(function: Callable[P, T]) -> Any:
            recipe = recipe_for(function)
            key_of, is_plain, ttl_s = recipe.template.key, recipe.is_plain, recipe.ttl_s
            has_context = recipe.has_context

            def read(*args: P.args, **kwargs: P.kwargs) -> Any:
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
                return run_blocking(reading)

            return recipe.finish(read, self.invalidate)

        return decorate


@atexit.register
def _close_all() -> None:
    """Queued evictions would otherwise end with the daemon threads."""
    for cache in list(LIVE_CACHES):
        if isinstance(cache, Cache):
            for core in cache._cores.of_this_process().values():
                run_blocking(core.close())
