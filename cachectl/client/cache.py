"""The cache for threaded code."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, Self, TypeVar

from cachectl.client.base import LIVE_CACHES, NO_COPY, BaseCache, checked_keys, one_id
from cachectl.client.bloom_guard import BloomGuard, GuardedId, NewIds, checked_ids
from cachectl.client.decorator import CachedFunction, Recipe
from cachectl.client.reading import Request
from cachectl.client.runtime import run_blocking
from cachectl.client.transport.target import Server
from cachectl.errors import InvalidationFailed
from cachectl.protocol.settings import Duration, seconds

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
        """Send any outstanding evictions, then end the cache's threads and connections."""
        run_blocking(self._core.close())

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
    ) -> T:
        """The cached value, or else the loader's, which is stored. None means "not found".

        Values are decoded as `type`, by default the loader's return annotation. `timeout` bounds
        the wait for another caller's load. `family` names the key's group in the statistics.
        With `guard=users.id(7)`, a miss returns None without a load if that filter lacks the id.
        """
        values = self._values
        decode = values.decoder_for(loader) if type is None else values.decoder(type)
        value: T = self._copy_of(key, decode, ttl)
        if value is NO_COPY:
            request = Request.checked(
                self._settings, loader, ttl, decode, timeout, family, one_id(guard)
            )
            value = run_blocking(self._core.reader.read(checked_keys([key]), request))[key]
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
    ) -> dict[str, T | None]:
        """A value for each key. The loader gets the missing keys and leaves out those not found."""
        decode = self._values.decoder_for_batch(loader, type)
        request = Request.checked(
            self._settings, loader, ttl, decode, timeout, family, guard, batch=True
        )
        return run_blocking(self._core.reader.read_many(checked_keys(keys), request))

    def invalidate(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> bool:
        """Evict the keys and refuse loads under way. Call it after the database commit.

        `again_after` evicts once more later, for loaders that read a lagging replica. An eviction
        that Redis does not confirm is queued, and raises `InvalidationFailed` or returns False.
        `guard=users.id(7)`, or a list of such, first adds the ids of new rows to their filters.
        """
        return run_blocking(
            self._invalidate(checked_keys(keys), self._again_s(again_after), ids=checked_ids(guard))
        )

    @contextlib.contextmanager
    def invalidating(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> Iterator[list[str]]:
        """Evict once the block has ended, however it ended. Append further keys to the list."""
        evicted, again_s = checked_keys(keys), self._again_s(again_after)
        checked_ids(guard)
        try:
            yield evicted
        except BaseException as error:  # the write may have committed all the same
            try:
                self.invalidate(*evicted, again_after=again_s, guard=guard)
            except InvalidationFailed as failure:
                error.add_note(f"Also, {failure}")
            raise
        self.invalidate(*evicted, again_after=again_s, guard=guard)

    def cached(
        self,
        template: str,
        ttl: Duration,
        *,
        type: Any = None,
        timeout: Duration | None = None,
        ignore: Collection[str] = (),
        guard: BloomGuard | None = None,
    ) -> Callable[[Callable[P, T]], CachedFunction[P, T, bool]]:
        """Cache a function under keys such as `user:{id}`, decoded as its return annotation."""
        ttl_s = seconds("ttl", ttl)
        timeout_s = None if timeout is None else seconds("timeout", timeout)

        def decorate(function: Callable[P, T]) -> Any:
            recipe = Recipe(
                function, template, ignore, type, self._values, guard, asynchronous=False
            )
            key_of, family = recipe.template.key, recipe.template.family
            self._example_keys.add(recipe.template.example_key)

            @functools.wraps(function)
            def read(*args: P.args, **kwargs: P.kwargs) -> Any:
                key = key_of(args, kwargs)
                value = self._copy_of(key, recipe.decode, ttl_s)
                if value is NO_COPY:
                    loader = functools.partial(function, *args, **kwargs)
                    id_of = recipe.id_of(args, kwargs)
                    request = Request.checked(
                        self._settings,
                        loader,
                        ttl_s,
                        recipe.decode,
                        timeout_s,
                        family,
                        id_of,
                        borrows=bool(ignore),
                    )
                    value = run_blocking(self._core.reader.read(checked_keys([key]), request))[key]
                return value

            def invalidate(*args: Any, **kwargs: Any) -> bool:
                keys, ids = checked_keys([key_of(args, kwargs)]), recipe.new_ids(args, kwargs)
                return run_blocking(self._invalidate(keys, self._again_s(None), family, ids))

            return recipe.finish(read, invalidate)

        return decorate


@atexit.register
def _close_all() -> None:
    """Queued evictions would otherwise end with the daemon threads."""
    for cache in list(LIVE_CACHES):
        if isinstance(cache, Cache):
            cache.close()
