"""Django's cache API."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache
from django.core.exceptions import ImproperlyConfigured

from cachectl.client import Cache, CacheUsageError, RedisUnavailable
from cachectl.client.runtime import STATE_LOCK
from cachectl.django.values import PlainValues
from cachectl.keynames import globs

# Django makes a backend for each thread and each async request. They share one cache.
_CACHES: list[tuple[object, object, Cache]] = []
_SOME_KEY, _SOME_VERSION = "\0key\0", 987_654_321


def _cache_for(location: Any, options: Mapping[str, Any]) -> Cache:
    if isinstance(location, str):  # a Sentinel's URL has commas of its own
        location = re.split(r"[;,]\s*(?=[\w+]+://)", location)
    if isinstance(location, list | tuple):  # the others are replicas, which can lag
        location = location[0] if location else ""
    with STATE_LOCK:
        for known, known_options, cache in _CACHES:
            if (known, known_options) == (location, options):
                return cache
        try:
            # `set` tells no other process, so none may keep copies.
            cache = Cache(location, **{**options, "local_ttl": 0})
        except CacheUsageError as error:
            raise ImproperlyConfigured(f"In CACHES: {error}") from None
        _CACHES.append((location, dict(options), cache))
        return cache


class CacheBackend(BaseCache):  # type: ignore[misc]
    """`OPTIONS` are the settings of `Cache`."""

    def __init__(self, server: Any, params: Mapping[str, Any]) -> None:
        super().__init__(params)
        options = dict(params.get("OPTIONS", {}))
        for name in ("MAX_ENTRIES", "CULL_FREQUENCY"):  # every backend takes these
            options.pop(name, None)
        self.cache = _cache_for(server, options)
        self._values = PlainValues(self.cache)

    def get_backend_timeout(self, timeout: Any = DEFAULT_TIMEOUT) -> float | None:
        seconds = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return None if seconds is None else max(float(seconds), 0)

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        made = self.make_and_validate_key(key, version)
        return self._values.get([made]).get(made, default)

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        given = {self.make_and_validate_key(key, version): key for key in keys}
        return {given[made]: value for made, value in self._values.get([*given]).items()}

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return self._values.has(self.make_and_validate_key(key, version))

    def set(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        made = self.make_and_validate_key(key, version)
        self._values.set({made: value}, self.get_backend_timeout(timeout))

    def set_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        given = {self.make_and_validate_key(key, version): key for key in data}
        values = {made: data[key] for made, key in given.items()}
        return [given[made] for made in self._values.set(values, self.get_backend_timeout(timeout))]

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        made = self.make_and_validate_key(key, version)
        return self._values.add(made, value, self.get_backend_timeout(timeout))

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        """A callable runs once across all processes, and a value that it loaded late is dropped."""
        made, ttl_s = self.make_and_validate_key(key, version), self.get_backend_timeout(timeout)
        loads = callable(default) and ttl_s != 0
        if found := self._values.get([made], counts_misses=not loads):
            return found[made]
        if loads:
            return self._values.load(made, default, ttl_s)
        value = default() if callable(default) else default
        with contextlib.suppress(RedisUnavailable):
            self._values.add(made, value, ttl_s)
        return self._values.get([made]).get(made, value)

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        made = self.make_and_validate_key(key, version)
        return self._values.touch(made, self.get_backend_timeout(timeout))

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        made = self.make_and_validate_key(key, version)
        if (total := self._values.incr(made, delta)) is None:
            raise ValueError(f"Key '{made}' not found.")
        return total

    def delete(self, key: Any, version: int | None = None) -> bool:
        return self._values.delete([self.make_and_validate_key(key, version)])

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        self._values.delete([self.make_and_validate_key(key, version) for key in keys])

    def clear(self) -> bool:
        """Removes the keys that this backend would make, of every version, and no others."""
        sample = self.make_key(_SOME_KEY, _SOME_VERSION)
        parts = re.split(f"({_SOME_KEY}|{_SOME_VERSION})", sample)
        if _SOME_KEY not in parts or not "".join(parts[::2]):
            raise ImproperlyConfigured(
                "clear() cannot tell this cache's keys from others: "
                "its KEY_FUNCTION must keep the key as it is, and add text of its own"
            )
        version = rf"(?:-?\d+|{re.escape(str(self.version))})"
        holes = {_SOME_KEY: ".*", str(_SOME_VERSION): version}
        pattern = "".join(holes[p] if at % 2 else re.escape(p) for at, p in enumerate(parts))
        glob = "*".join(globs.to_text(globs.quote(text.encode())) for text in parts[::2])
        self._values.clear(glob, re.compile(pattern.encode(), re.DOTALL).fullmatch)
        return True

    # Django's defaults for these take a call for each key, or are not atomic.
    async def aget_many(self, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(self.get_many)(*args, **kwargs)

    async def aset_many(self, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(self.set_many)(*args, **kwargs)

    async def adelete_many(self, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(self.delete_many)(*args, **kwargs)

    async def aincr(self, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(self.incr)(*args, **kwargs)

    async def aget_or_set(self, key: Any, default: Any, *args: Any, **kwargs: Any) -> Any:
        loader = async_to_sync(default) if inspect.iscoroutinefunction(default) else default
        return await sync_to_async(self.get_or_set)(key, loader, *args, **kwargs)
