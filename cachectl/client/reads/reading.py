"""A read, from the call to its value. `store` holds every call to Redis that it makes.

1. An in-process copy answers, if there is one.
2. Otherwise the callers of a key share one flight, whose leader asks Redis.
3. On a miss, the leader that gets the key's load lock runs the loader and stores the value.
   Leaders in other processes wait for that.
"""

import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from cachectl.client.guard.bloom_guard import GuardedId, checked_ids
from cachectl.client.guard.lookup import Guards
from cachectl.client.reads.sessions import sessions_of
from cachectl.client.reads.transactions import Watch, uses_django
from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.storage.local import Flight, LocalState
from cachectl.client.storage.store import Store
from cachectl.client.telemetry import FamilyCounters, Telemetry
from cachectl.client.values import not_found
from cachectl.client.values.forms import Form, NoRow
from cachectl.client.writes.writing import WRITES
from cachectl.errors import (
    CacheError,
    CacheUsageError,
    EncodeError,
    LoadFailed,
    LoadTimeout,
    RecursiveLoad,
)
from cachectl.protocol.entries import EMPTY, FREE, NOT_FOUND, OUTDATED, VALUE, Entry, Step
from cachectl.protocol.settings import Settings

if TYPE_CHECKING:
    from cachectl.client.reads.refresh import Refresher

Due = dict[str, tuple[Entry, FamilyCounters]]  # the hits that should be refreshed
_LOADS_OF_ONE_KEY = 4
_ODD_ID = (
    "A value of {} was not cached: its id is spelled like 007 or an upper-case uuid, which "
    "evictions would miss. Annotate the parameter as int or UUID, or digits that are text as str."
)
_FIRST_POLL_S, _LAST_POLL_S = 0.01, 0.1


@dataclass(slots=True)
class Request:
    """One call's arguments. With `batch`, the loader takes the missing keys and returns a dict."""

    loader: Callable[..., Any]
    form: Form
    ttl_s: float
    timeout_s: float
    family: str | None
    id_of: Callable[[str], GuardedId] | None  # by key, for a Bloom filter to judge
    batch: bool = False
    lends: bool = False  # the caller gives the loader something that is no part of the key
    has_odd_id: Callable[[str], bool] | None = None
    tags: tuple[str, ...] = ()  # their records' keys
    # Tokens of stored values that this caller cannot use, or wants to refresh.
    replacing: dict[str, bytes] = field(default_factory=dict)
    has_missed: bool = False  # the caller has just read the key itself
    found_sessions: list[Any] | None = None

    @property
    def sessions(self) -> list[Any]:
        if self.found_sessions is None:
            self.found_sessions = sessions_of(self.loader)
        return self.found_sessions


# While it is set, reads call their loaders and leave Redis alone.
BYPASS = ContextVar("cachectl_bypass", default=False)


def _no_row(request: Request) -> Entry:
    return Entry(NOT_FOUND, FREE, 0, b"", request.form.turned_away(), 0)


@dataclass(eq=False, repr=False)
class Reader:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _loader: "Loader"
    _refresher: "Refresher"
    _guards: Guards
    _telemetry: Telemetry
    start: Callable[[], Awaitable[None]] | None  # what must come before the next read

    async def read_many(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        values = await self.read(keys, request)
        return {key: values[key] for key in keys}

    async def read_one(self, key: str, request: Request) -> Any:
        value = (await self.read([key], request))[key]
        if type(value) is NoRow:
            raise value.error
        return value

    async def read(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        if BYPASS.get():
            return await self._load_directly(keys, request)
        if self.start:
            await self.start()
        began = now = perf_counter()
        deadline = began + request.timeout_s
        patience_s = max(request.timeout_s, self._settings.load_timeout)
        self._loader.refuse_recursion(keys)
        # Inside an `invalidating` block, a loader may see rows that are not yet committed.
        writing = any(write.open for write in writes) if (writes := WRITES.get()) else False
        tags = request.tags
        author = object() if writing else (request.form.author, tags)
        values: dict[str, Any] = {}
        missed: set[str] = set()
        if request.id_of and self._guards.copies:
            keys = self._past_filter_copies(keys, request, values)
        while True:
            boarded: list[tuple[Flight, bool]] = []
            led: list[Flight] = []
            due: Due = {}
            try:
                for key in self._from_copies(keys, request, values, missed, due):
                    family = self._telemetry.family_for(key, request.family)
                    flight, leads = self._local.board(key, author, family, now, now + patience_s)
                    boarded.append((flight, leads))
                    if leads:
                        led.append(flight)
                        flight.bare = request.form.bare
                        if tags:
                            self._local.tag(flight, tags)
                lockable, uncached = await self._look_up(led, request, due) if led else ([], [])
                if lockable:
                    lockable = await self._screen(lockable, uncached, request, writing)
            except BaseException:
                for flight in led:
                    self._local.land(flight, None, 0, keep=False)
                raise
            if lockable or uncached:
                job = self._loader.fill(lockable, uncached, request, deadline)
                if self._loader.borrows(request):
                    await self._runtime.attend(job, deadline - perf_counter())
                else:
                    await self._runtime.shield(job)
            if due and not writing:
                await self._refresher.start(due, request)

            keys = []
            for flight, leads in boarded:
                if flight.entry is None:
                    await self._local.wait(flight, deadline - perf_counter())
                if not flight.hit and flight.key not in missed:
                    missed.add(flight.key)
                    flight.family.misses += 1
                if flight.error is not None:
                    raise flight.error
                entry = flight.entry if leads or began < flight.true_at else None
                if entry and self._decode(flight.key, entry, flight.family, request, values):
                    if flight.key not in missed:
                        flight.family.redis_hits += 1
                    elif entry.fresh_s < 0:
                        flight.family.stale_served += 1
                elif entry and leads and flight.loaded and entry.fresh_s >= 0:
                    raise EncodeError("the loader's value was encoded, but cannot be decoded")
                elif perf_counter() < deadline:
                    keys.append(flight.key)
                else:
                    await self._give_up(flight, request, values)
            if not keys:
                return values
            now = perf_counter()

    async def _load_directly(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        loader = partial(request.loader, list(keys)) if request.batch else request.loader
        value = await self._runtime.call(loader, request.timeout_s)
        return {key: value.get(key) for key in keys} if request.batch else {keys[0]: value}

    def _past_filter_copies(
        self, keys: Sequence[str], request: Request, values: dict[str, Any]
    ) -> list[str]:
        """Adds to `values` the keys that a filter in this process lacks, and returns the rest."""
        assert request.id_of
        rest = []
        for key, asked in zip(keys, checked_ids([*map(request.id_of, keys)]), strict=True):
            if self._guards.copy_lacks(asked):
                self._telemetry.family_for(key, request.family).count_turned_away()
                values[key] = request.form.value_of(_no_row(request))
            else:
                rest.append(key)
        return rest

    async def _give_up(self, flight: Flight, request: Request, values: dict[str, Any]) -> None:
        """At the deadline: a stale value where that is allowed, or else the error."""
        key, family = flight.key, flight.family
        family.timeouts += 1
        stale = await self._store.read_stale([] if key in self._local.distrusted else [flight])
        if not stale or not self._decode(key, stale[flight], family, request, values):
            why = f"waited {request.timeout_s:g} s for a value of {family.pattern}"
            if self._loader.is_busy(key):
                why += f", while other loads held the slots (max_loads={self._settings.max_loads})"
            raise LoadTimeout(why)
        family.stale_served += 1

    def _from_copies(
        self,
        keys: Sequence[str],
        request: Request,
        values: dict[str, Any],
        missed: set[str],
        due: Due,
    ) -> Sequence[str]:
        """Adds to `values` and `due`, and returns the keys that have no copy."""
        if not self._local.copies:
            return keys
        rest = []
        for key in keys:
            copy = self._local.copies.get(key)
            if (
                copy is None
                or (now := perf_counter()) >= copy.usable_until
                or not copy.serves(request.tags)
                or not self._decode(key, copy.entry, copy.family, request, values)
            ):
                rest.append(key)
                continue
            if key not in missed:
                copy.family.local_hits += 1
                self._local.arc.hits.append(key)
            if self._refresher.is_due(copy.entry, copy.expires_at - now):
                due[key] = (copy.entry, copy.family)
        return rest

    async def _look_up(
        self, flights: list[Flight], request: Request, due: Due
    ) -> tuple[list[Flight], list[Flight]]:
        """Lands the hits. Returns the misses: those to fill, and those that Redis cannot take."""
        asked: list[Flight] = []
        lockable: list[Flight] = []
        uncached: list[Flight] = []
        for flight in flights:
            (uncached if flight.key in self._local.distrusted else asked).append(flight)
        if request.has_missed:
            request.has_missed = False
            return asked, uncached
        asked_at = perf_counter()
        found = await self._store.read(asked) if asked else []
        for flight, entry in zip(asked, found, strict=True):
            if isinstance(entry, Exception) or flight.key in self._local.distrusted:
                uncached.append(flight)
            elif entry and entry.fresh_s > 0 and entry.token != request.replacing.get(flight.key):
                flight.hit = True
                self._local.land(flight, entry, asked_at, keep=True)
                if self._refresher.is_due(entry, entry.fresh_s):
                    due[flight.key] = (entry, flight.family)
            else:
                if entry and entry.fresh_s == OUTDATED and entry.kind != EMPTY:
                    request.replacing[flight.key] = entry.token
                lockable.append(flight)
        return lockable, uncached

    async def _screen(
        self, flights: list[Flight], uncached: list[Flight], request: Request, writing: bool
    ) -> list[Flight]:
        """Lands the misses that a guard turns away, and returns those that may be stored."""
        ids = checked_ids([request.id_of(f.key) for f in flights]) if request.id_of else []
        asked_at, storable = perf_counter(), list[Flight]()
        absent = await self._guards.absent(ids)
        for place, flight in enumerate(flights):
            if ids and absent[place]:  # not stored, as such ids seldom come twice
                flight.family.turned_away += 1
                self._local.land(flight, _no_row(request), asked_at, keep=False)
                continue
            odd = bool(ids) and self._guards.is_odd(ids[place])
            if odd or (request.has_odd_id and request.has_odd_id(flight.key)):
                flight.stores = False
                self._telemetry.warn(_ODD_ID.format(flight.family.pattern))
            (storable if flight.stores and not writing else uncached).append(flight)
        return storable

    def _decode(
        self,
        key: str,
        entry: Entry,
        family: FamilyCounters,
        request: Request,
        values: dict[str, Any],
    ) -> bool:
        """An entry that is another function's, or of another shape, is noted for replacing."""
        began = perf_counter()
        try:
            values[key] = request.form.value_of(entry)
        except Exception:
            family.unreadable += 1
            request.replacing[key] = entry.token
            self._local.drop_copy(key)
            return False
        if entry.kind != NOT_FOUND:
            family.decode_latency.add(perf_counter() - began)
        return True


# The loads that the current code runs inside. Each set is emptied when its loader returns,
# because a task that the loader started can outlive it.
_ENCLOSING: ContextVar[tuple[tuple["Loader", set[str], Watch], ...]] = ContextVar(
    "loads", default=()
)


@dataclass(eq=False, repr=False)
class Loader:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _rng: random.Random

    def __post_init__(self) -> None:
        cap = self._settings.max_loads
        self.slots = self._runtime.slots(cap) if cap else None
        self._running: Counter[str] = Counter()  # by key
        self._loads = 0
        few = max(min(_LOADS_OF_ONE_KEY, cap // 2), 1)
        self._most_of_one_key = few if cap and self._settings.singleflight else math.inf

    def borrows(self, request: Request) -> bool:
        """Whether the loader may use its caller's session, and so must not outlive the call."""
        if request.lends or not self._settings.background_refresh:
            return True
        # Django keeps a connection for each request's thread, and closes it with the request.
        return bool(request.sessions) or (self._runtime.asynchronous and uses_django())

    def is_busy(self, key: str) -> bool:
        full = 0 < self._settings.max_loads <= self._loads
        return full or self._running[key] >= self._most_of_one_key

    def refuse_recursion(self, keys: Sequence[str]) -> None:
        for loader, loading, _ in _ENCLOSING.get():
            if loader is self and not loading.isdisjoint(keys):
                raise RecursiveLoad("a loader asked the cache for the key that it is loading")

    async def fill(
        self, lockable: list[Flight], uncached: list[Flight], request: Request, deadline: float
    ) -> None:
        """Land every flight. The `uncached` ones are loaded without a word to Redis."""
        flights = [*lockable, *uncached]
        shared = [flight.key for flight in flights if isinstance(flight.author, tuple)]
        try:
            # Each eviction of a key whose loader hangs would otherwise take one more slot.
            if any(self._running[key] >= self._most_of_one_key for key in shared):
                await self._runtime.signal().wait(min(_LAST_POLL_S, deadline - perf_counter()))
            else:
                await self._fill(lockable, uncached, request, deadline)
        finally:
            for flight in flights:
                if flight.entry is None:
                    self._local.land(flight, None, 0, keep=False)

    async def _fill(
        self, waiting: list[Flight], uncached: list[Flight], request: Request, deadline: float
    ) -> None:
        step = Step.ACQUIRE
        poll_s = _FIRST_POLL_S
        old_failures: set[tuple[str, bytes]] = set()
        while True:
            # In place before the request, so that a load which ends just after it is heard.
            wake = self._runtime.signal()
            for flight in waiting:
                flight.wake = wake
            asked_at = perf_counter()
            answers = await self._store.acquire(step, waiting, request.replacing)
            mine: dict[Flight, bytes | None] = dict.fromkeys(uncached)
            asked, waiting, uncached = waiting, [], []
            for flight, answer in zip(asked, answers, strict=True):
                if answer.status == "fresh":
                    self._local.land(flight, answer.entry, asked_at, keep=True)
                elif answer.status == "busy":
                    waiting.append(flight)
                elif answer.status == "failed":
                    # A failure from before this call is not its own: it waits the pause out.
                    if step is Step.ACQUIRE:
                        old_failures.add((flight.key, answer.token))
                    if await self._serve_stale([flight]):
                        continue
                    if (flight.key, answer.token) in old_failures:
                        waiting.append(flight)
                    else:
                        self._fail([flight], LoadFailed("the loader failed in another process"))
                else:
                    flight.stores = answer.status != "marked"
                    mine[flight] = answer.token if answer.status == "granted" else None
            # Load before waiting, so that two overlapping batches never wait for each other.
            if mine:
                await self._load_and_land(mine, request, deadline)
            if not waiting or perf_counter() >= deadline:
                return
            await wake.wait(min(poll_s, deadline - perf_counter()))
            step, poll_s = Step.WAIT, min(poll_s * 2, _LAST_POLL_S)

    async def _load_and_land(
        self, tokens: dict[Flight, bytes | None], request: Request, deadline: float
    ) -> None:
        locks = {flight: token for flight, token in tokens.items() if token}
        # A nested load works in its parent's slot; it would deadlock waiting for another.
        nested = any(loader is self and keys for loader, keys, _ in _ENCLOSING.get())
        slots = None if nested else self.slots
        if slots and not await slots.take(deadline - perf_counter()):
            await self._store.release(locks)
            return
        try:
            try:
                began = perf_counter()
                entries = await self.load(tokens, request)
            finally:
                if slots:
                    slots.give()
        except Exception as error:
            await self._store.release(locks, pause_s=self._settings.failure_pause)
            served = await self._serve_stale([] if isinstance(error, CacheUsageError) else [*locks])
            self._fail([flight for flight in tokens if flight not in served], error)
            return
        except BaseException:
            await self._store.release(locks)
            raise
        committed_at = perf_counter()
        stored = await self.commit({flight: entries[flight] for flight in locks})
        for flight, entry in entries.items():
            if flight in stored:
                # The commit did not look at the tags again.
                self._local.land(flight, entry, began if flight.tags else committed_at, keep=True)
            elif flight.private:
                self._local.land(flight, entry, -math.inf, keep=False)
            else:
                # A lost lock means an eviction, so only reads older than the load may share it.
                # With nothing to store there is no telling, and sharing shields the database.
                lost = not flight.stores or (flight in locks and entry.fresh_s > 0)
                self._local.land(flight, entry, began if lost else math.inf, keep=False)

    async def load(
        self, tokens: Mapping[Flight, bytes | None], request: Request
    ) -> dict[Flight, Entry]:
        """Call the loader once, and encode its results."""
        keys = [flight.key for flight in tokens]
        families = {flight.family for flight in tokens}
        loading = set(keys)
        versions = (
            await self._store.claim_tags(request.tags, request.ttl_s)
            if any(tokens.values())
            else {}
        )
        for flight in tokens:
            flight.loaded = True
            flight.stores &= versions is not None
        watch = Watch(request.sessions, asynchronous=self._runtime.asynchronous)
        outer = _ENCLOSING.get()
        enclosing = _ENCLOSING.set((*outer, (self, loading, watch)))
        with STATE_LOCK:
            self._running.update(keys)
            self._loads += 1
        began = perf_counter()
        try:
            call = partial(request.loader, list(keys)) if request.batch else request.loader
            with watch:
                try:
                    result = await self._runtime.call(call, next(iter(tokens)).give_up_at - began)
                except request.form.not_found as error:
                    if isinstance(error, CacheError) or not not_found.fits(error):
                        raise
                    result = NoRow(error)
            took_s = perf_counter() - began
            if await watch.saw_private_rows():
                for flight in tokens:
                    flight.private = True
                    flight.family.unshared_loads += 1
                for _, _, other in outer:
                    other.private = True
            found = _checked_batch(result, loading) if request.batch else {keys[0]: result}
            return {
                flight: self.entry(
                    found.get(flight.key), request.form, request.ttl_s, versions or {}
                )._replace(token=token or b"", load_s=took_s)
                for flight, token in tokens.items()
            }
        except Exception as error:
            for family in families:
                family.load_errors += 1
                family.encode_errors += isinstance(error, EncodeError)
            raise
        finally:
            loading.clear()
            _ENCLOSING.reset(enclosing)
            with STATE_LOCK:
                self._loads -= 1
                for key in keys:
                    self._running[key] -= 1
                    if not self._running[key]:
                        del self._running[key]
            for family in families:
                family.loads += 1
                family.load_latency.add(perf_counter() - began)

    def entry(self, value: Any, form: Form, ttl_s: float, tags: Mapping[str, bytes]) -> Entry:
        kind, payload, repairs = form.content(value)
        ttl_s = ttl_s if kind == VALUE else min(ttl_s, self._settings.not_found_ttl)
        fresh_s = self._settings.jittered(ttl_s, self._rng.random())
        return Entry(kind, FREE, 0, b"", payload, fresh_s, form.stamp, repairs, tags)

    async def commit(self, entries: dict[Flight, Entry]) -> set[Flight]:
        """The flights whose entries were stored."""
        public = {f: entry for f, entry in entries.items() if f.stores and not f.private}
        await self._store.release({f: e.token for f, e in entries.items() if f not in public})
        wanted = {flight: entry for flight, entry in public.items() if entry.fresh_s}
        unwanted = {flight: entry.token for flight, entry in public.items() if not entry.fresh_s}
        await self._store.release(unwanted, discard=True)
        stored = await self._store.commit(wanted)
        return {flight for flight, landed in zip(wanted, stored, strict=True) if landed}

    def _fail(self, flights: list[Flight], error: Exception) -> None:
        for flight in flights:
            flight.error = error
            self._local.land(flight, None, 0, keep=False)

    async def _serve_stale(self, flights: list[Flight]) -> Collection[Flight]:
        asked_at = perf_counter()
        stale = await self._store.read_stale(flights)
        for flight, entry in stale.items():
            self._local.land(flight, entry, asked_at, keep=False)
        return stale


def _checked_batch(result: Any, asked: set[str]) -> Mapping[str, Any]:
    """A dict keyed by ids rather than by keys would otherwise cache every key as not found."""
    if not isinstance(result, Mapping):
        raise CacheUsageError(f"the batch loader returned a {type(result).__name__}, not a dict")
    if not asked.issuperset(result):
        raise CacheUsageError(
            "the batch loader returned a key that it was not given",
            "Its dict maps the cache keys in its argument to their values.",
        )
    return result
