"""What `Cache` and `AsyncCache` share: configuration, argument checks and the in-process hit."""

import os
import random
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack

from cachectl.client.bloom_guard import GuardedId, checked_ids
from cachectl.client.codec import Codec, Decoder, JsonCodec, Values
from cachectl.client.core import Core
from cachectl.client.runtime import Runtime, Tasks, Threads
from cachectl.client.setup_check import check_setup
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.target import target_of
from cachectl.errors import CacheUsageError
from cachectl.protocol.address import RedisAddress
from cachectl.protocol.entries import NOT_FOUND
from cachectl.protocol.reports import Stats
from cachectl.protocol.settings import LONGEST_S, Duration, SettingChanges, Settings, seconds

if TYPE_CHECKING:
    from cachectl.client.prometheus import CacheCollector

ServerT = TypeVar("ServerT")

NO_COPY: Any = object()
LIVE_CACHES: "weakref.WeakSet[BaseCache[Any]]" = weakref.WeakSet()
# Never collected in a child: closing an asyncio socket would unregister the parent's too.
_PARENT_CORES: list[Core] = []


def checked_keys(keys: Iterable[str]) -> list[str]:
    """The distinct keys, in order."""
    if isinstance(keys, str | bytes):
        raise CacheUsageError("expected a list of keys, not one string")
    listed = list(keys)
    for key in listed:
        if not isinstance(key, str):
            raise CacheUsageError(f"a key must be a str, not {type(key).__name__}")
        if not key:
            raise CacheUsageError("a key must not be empty")
        if not key.isascii():
            try:
                key.encode()
            except UnicodeEncodeError:
                raise CacheUsageError("a key must be valid Unicode, with no surrogate") from None
    return listed if len(listed) == 1 else list(dict.fromkeys(listed))


def one_id(guard: GuardedId | None) -> Callable[[str], GuardedId] | None:
    if guard is None:
        return None
    (checked,) = checked_ids([guard])
    return lambda _: checked


def _settings_in(address: RedisAddress) -> SettingChanges:
    found: SettingChanges = {}
    if address.timeout_s is not None:
        found["redis_timeout"] = address.timeout_s
    if address.max_connections is not None:
        found["max_connections"] = address.max_connections
    if address.health_check_interval_s is not None:
        found["health_check_interval"] = address.health_check_interval_s
    return found


class BaseCache(Generic[ServerT]):
    _asynchronous: ClassVar[bool]

    def __init__(
        self,
        server: ServerT,
        *,
        codec: Codec | None = None,
        rng: random.Random | None = None,
        **settings: Unpack[SettingChanges],
    ) -> None:
        self._server, self._given = server, settings
        self._target = target_of(server, asynchronous=self._asynchronous)
        self._settings = Settings().changed(_settings_in(self._target.address) | settings)
        self._example_keys: set[str] = set()  # one for each decorated function
        self._values = Values(codec or JsonCodec())
        self._rng = rng
        self._core = self._new_core(Telemetry())
        LIVE_CACHES.add(self)

    @property
    def settings(self) -> Settings:
        return self._settings

    def clone(
        self,
        server: ServerT | None = None,
        *,
        codec: Codec | None = None,
        rng: random.Random | None = None,
        **changes: Unpack[SettingChanges],
    ) -> Self:
        """A new cache that differs from this one only as given."""
        server, codec = self._server if server is None else server, codec or self._values.codec
        return type(self)(server, codec=codec, rng=rng or self._rng, **self._given | changes)

    def stats(self) -> Stats:
        """This process's counters since the cache was made. It asks Redis nothing."""
        return self._core.stats()

    def collector(self, namespace: str = "cachectl_client") -> "CacheCollector":
        """For `prometheus_client.REGISTRY.register`."""
        from cachectl.client.prometheus import CacheCollector

        return CacheCollector(self.stats, namespace)

    async def _check(self) -> None:
        runtime = Tasks() if self._asynchronous else Threads()
        await check_setup(self._target, self._settings, runtime, self._example_keys)

    def _new_core(self, telemetry: Telemetry) -> Core:
        runtime: Runtime = Tasks() if self._asynchronous else Threads()
        rng = self._rng or random.Random()
        core = Core(self._target, self._settings, runtime, self._values, telemetry, rng)
        if not self._asynchronous:
            # A cache that is dropped without `close` must not leave its threads behind.
            weakref.finalize(self, core.stop.set).atexit = False
        return core

    def _replace_core(self, telemetry: Telemetry) -> None:
        """Leave the connections, copies and flights to the process or loop that made them."""
        old, new = self._core, self._new_core(telemetry)
        old.router.disown()
        new.closed = old.closed
        new.invalidator.pending.update(old.invalidator.pending)
        new.guards.known = old.guards.known
        self._core = new

    def _copy_of(self, key: str, decode: Decoder, ttl: Any) -> Any:
        """The in-process hit, kept clear of coroutines and locks; else `NO_COPY`."""
        try:
            copy = self._core.local.copies.get(key)
            if copy is None or perf_counter() >= copy.quiet_until:
                return NO_COPY
            if not 0 < (ttl.total_seconds() if type(ttl) is timedelta else ttl) <= LONGEST_S:
                return NO_COPY
            entry = copy.entry
            value = None if entry.kind == NOT_FOUND else decode(entry.payload)
        except Exception:  # a bad argument or payload, which the full read deals with
            return NO_COPY
        copy.family.local_hits += 1
        return value

    def _again_s(self, again_after: Duration | None) -> float:
        if again_after is None:
            return self._settings.invalidate_again_after
        return seconds("again_after", again_after, zero=True)

    async def _invalidate(
        self,
        keys: list[str],
        again_s: float,
        family: str | None = None,
        ids: Sequence[GuardedId] = (),
    ) -> bool:
        core = self._core
        core.launch()
        return await core.invalidator.invalidate(keys, again_s, family, ids)


def _after_fork() -> None:
    for cache in list(LIVE_CACHES):
        _PARENT_CORES.append(cache._core)
        cache._replace_core(Telemetry())


os.register_at_fork(after_in_child=_after_fork)
