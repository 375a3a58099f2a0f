"""What `Cache` and `AsyncCache` share: configuration, argument checks and the in-process hit."""

import os
import random
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from cachectl.client.codec import Codec, Decoder, JsonCodec, Values
from cachectl.client.core import Core
from cachectl.client.entry import NOT_FOUND
from cachectl.client.errors import CacheUsageError
from cachectl.client.guard import GuardedId, checked_ids
from cachectl.client.loading import Request
from cachectl.client.runtime import Runtime, Tasks, Threads
from cachectl.client.settings import LONGEST_S, Duration, Settings, seconds
from cachectl.client.telemetry import Stats, Telemetry
from cachectl.client.transport.target import target_of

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


class BaseCache(Generic[ServerT]):
    _asynchronous: ClassVar[bool]

    def __init__(
        self,
        server: ServerT,
        *,
        codec: Codec | None = None,
        rng: random.Random | None = None,
        **settings: Any,
    ) -> None:
        self._settings = Settings().changed(**settings)
        self._server = server
        self._target = target_of(server, asynchronous=self._asynchronous)
        self._values = Values(codec or JsonCodec())
        self._rng = rng
        self._core = self._new_core(Telemetry())
        LIVE_CACHES.add(self)

    @property
    def settings(self) -> Settings:
        return self._settings

    def clone(self, server: ServerT | None = None, **changes: Any) -> Self:
        """A new cache with this one's codec and settings, but for `server` and `changes`."""
        settings = {name: getattr(self._settings, name) for name in Settings.__dataclass_fields__}
        options = {"codec": self._values.codec, **settings, **changes}
        return type(self)(self._server if server is None else server, **options)

    def stats(self) -> Stats:
        """This process's counters since the cache was made. It asks Redis nothing."""
        return self._core.stats()

    def collector(self, namespace: str = "cachectl_client") -> "CacheCollector":
        """For `prometheus_client.REGISTRY.register`."""
        from cachectl.client.prometheus import CacheCollector

        return CacheCollector(self.stats, namespace)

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

    def _request(
        self,
        loader: Callable[..., Any],
        batch: bool,
        ttl: Duration,
        decode: Decoder,
        timeout: Duration | None,
        family: str | None,
        borrows: bool = False,
        id_of: Callable[[str], GuardedId] | None = None,
    ) -> Request:
        """A loader that `borrows` its caller's database session must not run after the call."""
        if not callable(loader):
            raise CacheUsageError(
                f"the loader must be a function, not {type(loader).__name__}",
                "Pass it without calling it, as in lambda: load(7).",
            )
        if family is not None and not isinstance(family, str):
            raise CacheUsageError(f"family must be a str, not {type(family).__name__}")
        timeout_s = self._settings.load_timeout if timeout is None else seconds("timeout", timeout)
        background = self._settings.background_refresh and not borrows
        if id_of is not None and not callable(id_of):
            raise CacheUsageError(
                "guard= must be a function from a key to its id",
                "As in lambda key: users.id(key.removeprefix('user:')).",
            )
        ttl_s = seconds("ttl", ttl)
        return Request(loader, batch, ttl_s, decode, timeout_s, family, background, id_of)

    def _again_s(self, again_after: Duration | None) -> float:
        if again_after is None:
            return self._settings.invalidate_again_after
        return seconds("again_after", again_after, zero=True)

    async def _read(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        core = self._core
        if not core.ready:
            await core.start()
        return await core.reader.read(keys, request)

    async def _read_many(self, keys: Iterable[str], request: Request) -> dict[str, Any]:
        wanted = checked_keys(keys)
        values = await self._read(wanted, request)
        return {key: values[key] for key in wanted}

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
