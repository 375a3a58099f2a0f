"""Django's cache API."""

import contextlib
import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from asgiref.sync import async_to_sync, sync_to_async
from django.core.cache.backends.base import DEFAULT_TIMEOUT, MEMCACHE_MAX_KEY_LENGTH, BaseCache
from django.core.exceptions import ImproperlyConfigured

from cachectl.client import RedisUnavailable
from cachectl.client.plain import PlainValues
from cachectl.django.options import cache_for
from cachectl.django.pickles import Pickles, could_be_a_value
from cachectl.keynames import globs

_SOME_KEY, _SOME_VERSION = "\0key\0", 987_654_321
# What Django itself can make again: pages, template fragments, and sessions that have a row.
_DISPOSABLE = ("views.decorators.cache.", "template.cache.", "django.contrib.sessions.cached_db")


class CacheBackend(BaseCache):  # type: ignore[misc]
    """`OPTIONS` are the settings of `Cache`, the options of a URL, and `IGNORE_EXCEPTIONS`."""

    def __init__(self, server: Any, params: Mapping[str, Any]) -> None:
        super().__init__(params)
        options = params.get("OPTIONS", {})
        self.cache = cache_for(server, options)
        self._disposable = PlainValues(self.cache, Pickles(), disposable=True)
        everything = bool(options.get("IGNORE_EXCEPTIONS"))
        self._others = PlainValues(self.cache, Pickles(), disposable=everything)

    def validate_key(self, key: str) -> None:
        """Django's own check is slow, and finds nothing in most keys."""
        if len(key) > MEMCACHE_MAX_KEY_LENGTH or " " in key or not key.isprintable():
            super().validate_key(key)

    def _values(self, *keys: Any) -> PlainValues:
        for key in keys:
            if not (isinstance(key, str) and key.startswith(_DISPOSABLE)):
                return self._others
        return self._disposable

    def get_backend_timeout(self, timeout: Any = DEFAULT_TIMEOUT) -> float | None:
        seconds = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return None if seconds is None else max(float(seconds), 0)

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        made = self.make_and_validate_key(key, version)
        return self._values(key).get([made]).get(made, default)

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        given = {self.make_and_validate_key(key, version): key for key in keys}
        found = self._values(*given.values()).get([*given])
        return {given[made]: value for made, value in found.items()}

    def has_key(self, key: Any, version: int | None = None) -> bool:
        return bool(self._values(key).get([self.make_and_validate_key(key, version)]))

    def set(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> None:
        made = self.make_and_validate_key(key, version)
        self._values(key).set({made: value}, self.get_backend_timeout(timeout))

    def set_many(
        self, data: Mapping[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        given = {self.make_and_validate_key(key, version): key for key in data}
        values = {made: data[key] for made, key in given.items()}
        failed = self._values(*data).set(values, self.get_backend_timeout(timeout))
        return [given[made] for made in failed]

    def add(
        self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> bool:
        made = self.make_and_validate_key(key, version)
        return self._values(key).add(made, value, self.get_backend_timeout(timeout))

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        """A callable runs once across all processes, and a value that it loaded late is dropped."""
        made, ttl_s = self.make_and_validate_key(key, version), self.get_backend_timeout(timeout)
        values = self._disposable  # the caller has said how to make it again
        if callable(default) and ttl_s != 0:
            return values.get_or_load(made, default, ttl_s)
        if found := values.get([made]):
            return found[made]
        value = default() if callable(default) else default
        with contextlib.suppress(RedisUnavailable):
            values.add(made, value, ttl_s)
        return values.get([made]).get(made, value)

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        made = self.make_and_validate_key(key, version)
        return self._values(key).touch(made, self.get_backend_timeout(timeout))

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        made = self.make_and_validate_key(key, version)
        if (total := self._values(key).incr(made, delta)) is None:
            raise ValueError(f"Key '{made}' not found.")
        return total

    def delete(self, key: Any, version: int | None = None) -> bool:
        heads = self._values(key).delete([self.make_and_validate_key(key, version)])
        return any(map(could_be_a_value, heads))

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        given = {self.make_and_validate_key(key, version): key for key in keys}
        self._values(*given.values()).delete_many([*given])

    def clear(self) -> bool:
        """Removes the keys that this backend would make, of every version, and no others."""
        sample = self.cache.settings.prefix + self.make_key(_SOME_KEY, _SOME_VERSION)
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
        self._others.clear(glob, re.compile(pattern.encode(), re.DOTALL).fullmatch)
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
