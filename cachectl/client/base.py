"""What `Cache` and `AsyncCache` share: configuration, argument checks and the in-process hit."""

import asyncio
import contextlib
import functools
import inspect
import random
import weakref
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, Unpack

from cachectl.client.core import Core
from cachectl.client.cores import Cores
from cachectl.client.counters.sums import CounterSpec, Flush, Sums
from cachectl.client.databases.watch import has_written
from cachectl.client.decorator import Recipe
from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId, NewIds, checked_ids
from cachectl.client.keys.authors import Authors
from cachectl.client.keys.context import Context, getters_of
from cachectl.client.keys.given import Eviction, checked_key, listed_keys, spec_for
from cachectl.client.keys.known import KnownTemplates
from cachectl.client.keys.templates import KeyTemplate
from cachectl.client.reads.loads import LOADS
from cachectl.client.reads.request import Request, Spec
from cachectl.client.runtime import Job, notice_fork, run_blocking
from cachectl.client.setup_check import check_setup
from cachectl.client.stats.totals import of_all_processes
from cachectl.client.storage.tags import tag_keys, tags_of_an_entry
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.logins import with_password
from cachectl.client.transport.router import Router
from cachectl.client.transport.target import target_of
from cachectl.client.values.codec import Codec, JsonCodec
from cachectl.client.values.forms import Forms
from cachectl.client.values.not_found import NotFound, checked_not_found
from cachectl.client.values.records import field_names
from cachectl.client.writes.writing import Write, WrittenEntry, open_writes
from cachectl.errors import CacheUsageError, EncodeError, NoKey
from cachectl.protocol.address import RedisAddress
from cachectl.protocol.reports import Stats
from cachectl.protocol.settings import Duration, SettingChanges, Settings, seconds
from cachectl.protocol.tokens import Password

if TYPE_CHECKING:
    from cachectl.client.stats.prometheus import CacheCollector

ServerT = TypeVar("ServerT")

_OVERRIDDEN = ("_server", "_given", "_target", "_settings", "_cores")
_NOWHERE = "unix:///dev/null"
LIVE_CACHES: "weakref.WeakSet[BaseCache[Any]]" = weakref.WeakSet()


def one_id(guard: GuardedId) -> Callable[[str], GuardedId]:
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
        password: Password | None = None,
        codec: Codec | None = None,
        rng: random.Random | None = None,
        **settings: Unpack[SettingChanges],
    ) -> None:
        notice_fork()
        self._templates = KnownTemplates()
        self._authors = Authors()
        self._counters: dict[str, CounterSpec] = {}
        self._forms = Forms(codec or JsonCodec())
        self._rng = rng
        self._point_at(with_password(server, password, asynchronous=self._asynchronous), settings)
        LIVE_CACHES.add(self)

    def _point_at(self, server: ServerT, given: SettingChanges) -> None:
        unused = not server and given.get("enabled") is False  # where there is no Redis to name
        target = target_of(_NOWHERE if unused else server, asynchronous=self._asynchronous)
        self._settings = settings = Settings().changed(_settings_in(target.address) | given)
        self._server, self._given, self._target = server, given, target
        self._cores = Cores(
            target, settings, self._rng, self._counters, asynchronous=self._asynchronous
        )

    @property
    def _core(self) -> Core:
        return self._cores.here()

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
        server, codec = self._server if server is None else server, codec or self._forms.codec
        return type(self)(server, codec=codec, rng=rng or self._rng, **self._given | changes)

    def stats(self) -> Stats:
        """This process's counters since the cache was made. It asks Redis nothing."""
        return self._cores.stats()

    def collector(
        self, namespace: str = "cachectl_client", *, all_processes: bool = False
    ) -> "CacheCollector":
        """For `prometheus_client.REGISTRY.register`.

        With `all_processes`, a scrape adds up every process that uses this Redis database.
        """
        from cachectl.client.stats.prometheus import CacheCollector, TotalsCollector

        if all_processes:
            return TotalsCollector(self._totals, namespace)
        return CacheCollector(self.stats, namespace)

    def _totals(self) -> tuple[Stats, int] | None:
        """On connections of its own, since a scrape comes from any thread."""
        if not self._settings.enabled:
            return self.stats(), 1
        runtime = self._cores.new_runtime()
        router = Router(self._target, self._settings, runtime, Telemetry(quiet=True))
        job = of_all_processes(
            router, self._settings.prefix, self._cores.shared.telemetry.id, self.stats()
        )
        if not self._asynchronous:
            return run_blocking(job)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, job).result()

    @contextlib.contextmanager
    def _overridden(self, server: ServerT, changes: SettingChanges) -> Iterator[None]:
        before = {name: vars(self)[name] for name in _OVERRIDDEN}
        shared = self._cores.shared
        self._point_at(server, self._given | changes)
        shared.flushes_paused = True  # or a test's database would get the real sums
        try:
            yield
        finally:
            vars(self).update(before)
            shared.flushes_paused = False

    def _running_core(self) -> Core:
        core = self._cores.here()
        core.launch()
        return core

    def _counter(
        self, name: str, flush: Flush, every: Duration, buffered: bool
    ) -> Callable[[], Sums]:
        spec = self._counters[name] = CounterSpec(name, flush, seconds("every", every), buffered)
        return lambda: self._cores.here().sums(spec)

    async def _check(self) -> None:
        if self._settings.enabled:
            examples = [self._settings.prefix + t.example_key for t in self._templates]
            await check_setup(self._target, self._settings, self._cores.new_runtime(), examples)

    def _turns_away(self, recipe: Recipe, args: Sequence[Any]) -> bool:
        """Whether the filter's copy lacks a plain id. The full read deals with any other."""
        copy_key, place, arity = recipe.plain_id or ("", 0, 0)
        core = self._cores.recent_or_here()
        copy = core.guards.copies.get(copy_key)
        if copy is None or LOADS.get() or core.tracing.tracer:
            return False
        if len(args) != arity or not copy.lacks_value(args[place]):
            return False
        core.telemetry.named(recipe.template.family).count_turned_away()
        return True

    def _without_a_key(
        self, recipe: Recipe, args: Sequence[Any], kwargs: Mapping[str, Any], why: NoKey
    ) -> Coroutine[Any, Any, Any]:
        call = functools.partial(recipe.function, *args, **kwargs)
        return self._running_core().reader.without_a_key(call, recipe.template.family, str(why))

    def _again_s(self, again_after: Duration | None) -> float:
        if again_after is None:
            return self._settings.invalidate_again_after
        return seconds("again_after", again_after, zero=True)

    def _request(
        self, loader: Callable[..., Any], spec: Spec, ttl: Duration, timeout: Duration | None
    ) -> Request:
        if not callable(loader):
            raise CacheUsageError(
                f"the loader must be a function, not {type(loader).__name__}",
                "Pass it without calling it, as in lambda: load(7).",
            )
        if spec.family is not None and not isinstance(spec.family, str):
            raise CacheUsageError(f"family must be a str, not {type(spec.family).__name__}")
        if spec.id_of is not None and not callable(spec.id_of):
            raise CacheUsageError(
                "guard= must be a function from a key to its id",
                "As in lambda key: users.id(key.removeprefix('user:')).",
            )
        settings = self._settings
        timeout_s = settings.load_timeout if timeout is None else seconds("timeout", timeout)
        return Request(loader, spec, seconds("ttl", ttl), timeout_s, settings.background_refresh)

    def _read_many(
        self,
        keys: Iterable[str],
        loader: Callable[..., Any],
        spec: Spec,
        ttl: Duration,
        timeout: Duration | None,
    ) -> Coroutine[Any, Any, dict[str, Any]]:
        request, given = self._request(loader, spec, ttl, timeout), listed_keys(keys)
        request.batch = True
        request.own_specs = {
            checked_key(key): spec_for(key, spec, self._settings.prefix)
            for key in given
            if type(key) is not str
        }
        return self._core.reader.read_many([*dict.fromkeys(map(checked_key, given))], request)

    def _recipes(
        self,
        text: str,
        ttl: Duration,
        type: Any,
        timeout: Duration | None,
        ignore: Collection[str],
        guard: BloomGuard | None,
        not_found: NotFound,
        name: str | None,
        tags: Iterable[str],
        background_refresh: bool | None,
        context: Context | None,
    ) -> Callable[[Any], Recipe]:
        timeout_s = self._settings.load_timeout if timeout is None else seconds("timeout", timeout)
        getters = getters_of(context)
        if background_refresh is None:  # a context or an ignored session is its caller's
            background_refresh = self._settings.background_refresh and not (ignore or getters)
        elif not isinstance(background_refresh, bool):
            raise CacheUsageError("background_refresh must be True or False")
        declared = checked_not_found(not_found)
        options = declared, guard, seconds("ttl", ttl), timeout_s, background_refresh
        listed = tags_of_an_entry(tags)
        if name is not None and not isinstance(name, str):
            raise CacheUsageError("name= must be a str")

        def recipe_for(function: Any) -> Recipe:
            if inspect.iscoroutinefunction(function) != self._asynchronous:
                raise CacheUsageError(
                    "Cache.cached takes a plain function, and AsyncCache.cached an async one"
                )
            template = KeyTemplate(text, function, ignore, getters)
            author = name or self._authors.checked_name(function, template.family)
            recipe = Recipe(
                function,
                template,
                author,
                type,
                self._forms,
                *options,
                listed,
                self._target.address,
                self._authors,
                self._settings.prefix,
            )
            self._templates.add(text, template)
            return recipe

        return recipe_for

    async def _invalidate(
        self,
        keys: Sequence[str],
        again_s: float,
        guard: NewIds,
        write: Write | None = None,
        tags: Iterable[str] = (),
    ) -> bool:
        if write:
            self._core.marks.end(write)
        eviction = Eviction.of(keys, tags, guard, self._templates, self._settings.prefix)
        done, writer = True, (write.token, write.stores) if write else (b"", None)
        if self._settings.enabled:
            done = await self._running_core().invalidator.invalidate(eviction, again_s, *writer)
        if eviction.mistake:
            raise eviction.mistake
        return done

    def _checked_eviction(
        self, keys: Sequence[str], tags: Iterable[str], guard: NewIds
    ) -> Eviction:
        eviction = Eviction.of(keys, tags, guard, self._templates, self._settings.prefix)
        if eviction.mistake:
            raise eviction.mistake
        return eviction

    def _marking(
        self, write: Write, keys: Sequence[str], tags: Iterable[str] = (), guard: NewIds = None
    ) -> Job:
        """Raises for bad keys at once, before the write."""
        eviction = self._checked_eviction(keys, tags, guard)
        return self._running_core().marks.mark(write, eviction)

    async def _storing(
        self, write: Write, key: str, ttl: Duration, type: Any, tags: Iterable[str]
    ) -> Callable[[WrittenEntry], Job]:
        """Before a `writing` block. Returns what to do after it."""
        core, ttl_s = self._running_core(), seconds("ttl", ttl)
        unnamed = self._forms.of_type(Any)
        spec = spec_for(key, Spec(unnamed, tag_keys(tags, core.prefix)), core.prefix)
        versions = await core.store.claim_tags(spec.tags, ttl_s) if self._settings.enabled else None

        async def store(written: WrittenEntry) -> None:
            # Inside another block or an open transaction, the value may yet be rolled back.
            nested = any(each is not write for each in open_writes())
            if versions is None or nested or not hasattr(written, "value"):
                return
            form = spec.form
            if form is unnamed:
                known = written.value.__class__ if field_names(written.value.__class__) else Any
                form = self._forms.of_type(known if type is None else type)
            try:
                content = form.content(written.value)
            except EncodeError as error:
                core.loader.cannot_store(core.telemetry.family_for(key, spec.family), error)
                return
            entry = core.loader.entry(content, form, ttl_s)._replace(tags=versions)
            if entry.fresh_s and not await has_written(asynchronous=self._asynchronous):
                write.stores[str(key)] = core.store.stored(entry._replace(token=write.token))

        return store
