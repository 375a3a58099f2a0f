"""The cache for threaded code."""

import atexit
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, Self, TypeVar

from cachectl.client.base import LIVE_CACHES, NO_COPY, BaseCache, one_id
from cachectl.client.bloom_guard import BloomGuard, GuardedId, NewIds
from cachectl.client.decorator import CachedFunction
from cachectl.client.forms import NotFound
from cachectl.client.keys import checked_key, checked_keys
from cachectl.client.runtime import run_blocking
from cachectl.client.transport.target import Server
from cachectl.client.writing import Write, WrittenKeys
from cachectl.errors import InvalidationFailed
from cachectl.protocol.settings import Duration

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
        not_found: NotFound = (),
    ) -> T:
        """The cached value, or else the loader's, which is stored. None means "not found".

        Values are decoded as `type`, by default the loader's return annotation. `timeout` bounds
        the wait for another caller's load. `family` names the key's group in the statistics.
        With `guard=users.id(7)`, a miss returns None without a load if that filter lacks the id.
        `not_found` names the exceptions that mean "no such row"; they are cached as None is.
        """
        form = self._form(loader, type, not_found)
        value: T = self._copy_of(key, form, ttl)
        if value is NO_COPY:
            request = self._request(loader, form, ttl, timeout, family, one_id(guard))
            value = run_blocking(self._core.reader.read_one(checked_key(key), request))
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
        form = self._forms.of_batch(loader, type)
        request = self._request(loader, form, ttl, timeout, family, guard, batch=True)
        return run_blocking(self._core.reader.read_many(checked_keys(keys), request))

    def invalidate(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> bool:
        """Evict the keys and refuse loads under way. Call it after the database commit.

        `again_after` evicts once more later, for loaders that read a lagging replica. An eviction
        that Redis does not confirm is queued, and raises `InvalidationFailed` or returns False.
        `guard=users.id(7)`, or a list of such, first adds the ids of new rows to their filters.
        """
        return run_blocking(self._invalidate(keys, self._again_s(again_after), guard))

    @contextlib.contextmanager
    def invalidating(
        self, *keys: str, again_after: Duration | None = None, guard: NewIds = None
    ) -> Iterator[list[str]]:
        """Keep the keys out of the cache from now until the block has ended, however it ends.

        Put it around the transaction, and append further keys to the list before the commit.
        """
        again_s, write = self._again_s(again_after), Write()
        marking = self._marking(write, keys, guard)
        evicted = WrittenKeys(keys, lambda added: run_blocking(self._marking(write, added)))
        try:
            self._core.marks.begin(write)
            run_blocking(marking)
            yield evicted
        except BaseException as error:  # the write may have committed all the same
            try:
                run_blocking(self._invalidate(evicted, again_s, guard, write))
            except InvalidationFailed as failure:
                error.add_note(f"Also, {failure}")
            raise
        run_blocking(self._invalidate(evicted, again_s, guard, write))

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
    ) -> Callable[[Callable[P, T]], CachedFunction[P, T, bool]]:
        """Cache a function under keys such as `user:{id}`, decoded as its return annotation.

        Functions share entries only if they have the same `name`, by default their own.
        """
        recipe_for = self._recipes(template, ttl, type, timeout, ignore, guard, not_found, name)

        def decorate(function: Callable[P, T]) -> Any:
            recipe = recipe_for(function)
            key_of, varies, ttl_s = recipe.template.key, recipe.template.varies, recipe.ttl_s

            def read(*args: P.args, **kwargs: P.kwargs) -> Any:
                key = key_of(args, kwargs)
                form = recipe.form_for(args, kwargs) if varies else recipe.form
                value = self._copy_of(key, form, ttl_s)
                if value is NO_COPY:
                    request = recipe.request(form, args, kwargs)
                    value = run_blocking(self._core.reader.read_one(checked_key(key), request))
                return value

            return recipe.finish(read, self.invalidate)

        return decorate


@atexit.register
def _close_all() -> None:
    """Queued evictions would otherwise end with the daemon threads."""
    for cache in list(LIVE_CACHES):
        if isinstance(cache, Cache):
            cache.close()
