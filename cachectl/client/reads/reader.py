"""A read, from the call to its value. `store` holds every call to Redis that it makes.

1. An in-process copy answers, if there is one.
2. Otherwise the callers of a key share one flight, whose leader asks Redis.
3. On a miss, the leader hands the flight to `loader`.
4. A hit that is near its expiry may be refreshed.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from cachectl.client.guard.bloom_guard import GuardedId, checked_ids
from cachectl.client.guard.lookup import Guards
from cachectl.client.reads.loader import Loader
from cachectl.client.reads.loads import (
    BYPASS,
    LOADS,
    enclosing_loads,
    pass_on_context,
    pass_on_tags,
)
from cachectl.client.reads.refresh import Due, Refresher
from cachectl.client.reads.request import Request, Spec
from cachectl.client.reads.slots import function_of
from cachectl.client.runtime import Runtime
from cachectl.client.storage.bus import Bus
from cachectl.client.storage.local import NOT_LOADED, Flight, LocalState
from cachectl.client.storage.store import Store
from cachectl.client.telemetry import FamilyCounters, Telemetry
from cachectl.client.values.forms import NoRow, Unfit
from cachectl.client.writes.writing import WRITES, open_writes
from cachectl.errors import LoadTimeout, RecursiveLoad
from cachectl.protocol.entries import EMPTY, FREE, NOT_FOUND, OUTDATED, Entry
from cachectl.protocol.reasons import Reason
from cachectl.protocol.settings import Settings


class _Read:
    """One call's progress."""

    __slots__ = (
        *("request", "began", "deadline", "outer", "writing"),
        *("values", "missed", "replacing", "due", "asked_redis", "not_stored"),
    )

    def __init__(self, request: Request) -> None:
        self.request = request
        self.began = perf_counter()
        self.deadline = self.began + request.timeout_s
        self.outer = enclosing_loads() if LOADS.get() else ()
        # Inside an `invalidating` block, a loader may see rows that are not yet committed.
        self.writing = bool(WRITES.get() and open_writes())
        self.values: dict[str, Any] = {}
        self.missed: set[str] = set()
        self.replacing: dict[str, bytes] = {}  # the tokens of entries that it cannot use
        self.due: Due = {}
        self.asked_redis = False
        self.not_stored: Reason | None = None


def _no_row(spec: Spec) -> Entry:
    return Entry(NOT_FOUND, FREE, 0, b"", spec.form.turned_away(), 0)


def _guarded_id(key: str, spec: Spec) -> GuardedId | None:
    return checked_ids([spec.id_of(key)])[0] if spec.id_of else None


@dataclass(eq=False, repr=False)
class Reader:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _bus: Bus
    _loader: Loader
    _refresher: Refresher
    _guards: Guards
    _telemetry: Telemetry
    start: Callable[[], Awaitable[None]] | None  # what must come before the next read

    async def read_many(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        values = await self._read(keys, _Read(request))
        return {key: None if type(values[key]) is NoRow else values[key] for key in keys}

    async def read_one(self, key: str, request: Request) -> Any:
        value = (await self._read([key], _Read(request)))[key]
        if type(value) is NoRow:
            raise value.error
        return value

    async def without_a_key(self, call: Callable[[], Any], pattern: str, why: str) -> Any:
        """The function's own answer. No eviction could reach what is built from it."""
        for load in enclosing_loads():
            load.made_a_call_without_a_key = True
        if self._settings.enabled:
            family = self._telemetry.named(pattern)
            family.misses += 1
            self._telemetry.not_stored(family, Reason.NO_KEY, f"Here, {why}.")
        return await self._runtime.call(call, math.inf)

    def _read(self, keys: Sequence[str], read: _Read) -> Awaitable[dict[str, Any]]:
        if BYPASS.get() or not self._settings.enabled:
            return self._load_directly(keys, read.request)
        if self._telemetry.tracing.is_on():
            return self._traced(keys, read)
        return self._values(keys, read)

    async def _traced(self, keys: Sequence[str], read: _Read) -> dict[str, Any]:
        family_for, spec_of = self._telemetry.family_for, read.request.spec_of
        families = (family_for(key, spec_of(key).family).pattern for key in keys)
        with self._telemetry.tracing.span("get", families) as span:
            values = await self._values(keys, read)
            hit = "redis_hit" if read.asked_redis else "local_hit"
            span["outcome"] = "miss" if read.missed else hit
            if read.request.batch:
                span.update(keys=len(keys), misses=len(read.missed))
            if read.not_stored:
                span["not_stored"] = read.not_stored.value
        return values

    async def _values(self, keys: Sequence[str], read: _Read) -> dict[str, Any]:
        request = read.request
        if self.start:
            await self.start()
        if read.outer:
            for key in keys:
                pass_on_context(read.outer, request.spec_of(key).context)
            if any(o.loader is self._loader and not o.keys.isdisjoint(keys) for o in read.outer):
                if request.always_answers:
                    return await self._load_directly(keys, request)
                raise RecursiveLoad("a loader asked the cache for the key that it is loading")
        elif self._guards.copies:
            keys = self._past_filter_copies(keys, read)
        now, looks_up = read.began, not request.has_missed
        patience_s = self._settings.load_timeout
        if request.timeout_s > patience_s:
            patience_s = request.timeout_s
        while keys:
            joined: list[tuple[Flight, bool]] = []
            led: list[Flight] = []
            try:
                for key in self._from_copies(keys, read) if self._local.copies else keys:
                    spec = request.spec_of(key)
                    family = self._telemetry.family_for(key, spec.family)
                    alone = read.writing or key in self._loader.unshared
                    author = object() if alone else (spec.form.author, spec.tags)
                    flight, leads = self._local.join(
                        key, spec, author, family, now, now + patience_s
                    )
                    joined.append((flight, leads))
                    if leads:
                        led.append(flight)
                lockable, uncached = await self._look_up(led, read, looks_up)
                if lockable:
                    lockable = await self._screen(lockable, uncached, read)
            except BaseException:
                for flight in led:
                    self._local.finish(flight, None, 0, keep=False)
                raise
            if lockable or uncached:
                job = self._loader.fill(lockable, uncached, request, read.replacing, read.deadline)
                if request.background:
                    await self._runtime.shield(job)
                else:
                    await self._runtime.attend(job, read.deadline - perf_counter())
            keys = []
            for flight, leads in joined:
                if flight.entry is None:
                    await self._local.wait(flight, read.deadline - perf_counter())
                if not self._take(flight, leads, read):
                    cannot_replace = flight.spec.form.bare and flight.key in read.replacing
                    if perf_counter() < read.deadline and not cannot_replace:
                        keys.append(flight.key)
                    else:
                        await self._give_up(flight, read)
            if keys:
                now, looks_up = perf_counter(), True
        if read.due and not read.writing:
            refreshed = await self._refresher.refresh(read.due, request, read.deadline)
            read.values.update((flight.key, flight.value) for flight in refreshed)
        return read.values

    def _take(self, flight: Flight, leads: bool, read: _Read) -> bool:
        """Whether the flight has given this caller its value."""
        key, family, entry = flight.key, flight.family, flight.entry
        read.asked_redis = True
        if not flight.hit and key not in read.missed:
            read.missed.add(key)
            family.misses += 1
        if leads and flight.error is not None:
            raise flight.error
        if entry is None or not (leads or read.began < flight.true_at):
            return False
        if leads and flight.value is not NOT_LOADED and entry.fresh_s >= 0:
            read.values[key], read.not_stored = flight.value, flight.not_stored or read.not_stored
        elif not self._decode(key, entry, flight.spec, family, read):
            return False
        if key not in read.missed:
            family.redis_hits += 1
        elif entry.fresh_s < 0:
            family.stale_served += 1
        if read.outer and not leads and flight.not_stored:
            pass_on_tags(read.outer, None)  # nothing vouches for the load that it shared
        return True

    async def _load_directly(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        if outer := enclosing_loads():  # of another cache, which is on
            for key in keys:
                pass_on_context(outer, request.spec_of(key).context)
        loader = partial(request.loader, list(keys)) if request.batch else request.loader
        value = await self._runtime.call(loader, math.inf) if keys else {}
        return {key: value.get(key) for key in keys} if request.batch else {keys[0]: value}

    def _past_filter_copies(self, keys: Sequence[str], read: _Read) -> list[str]:
        """Answers the keys that a filter in this process lacks, and returns the rest."""
        rest = []
        for key in keys:
            spec = read.request.spec_of(key)
            if (asked := _guarded_id(key, spec)) and self._guards.copy_lacks(asked):
                self._telemetry.family_for(key, spec.family).count_turned_away()
                read.missed.add(key)
                read.values[key] = spec.form.value_of(_no_row(spec))
            else:
                rest.append(key)
        return rest

    async def _give_up(self, flight: Flight, read: _Read) -> None:
        """At the deadline: a stale value where that is allowed, or else the error."""
        key, family, request = flight.key, flight.family, read.request
        family.timeouts += perf_counter() >= read.deadline
        if request.always_answers:
            read.values |= await self._load_directly([key], request)
            return
        stale = await self._store.read_stale([] if key in self._local.distrusted else [flight])
        if not stale or not self._decode(key, stale[flight], flight.spec, family, read):
            why = f"waited {request.timeout_s:g} s for a value of {family.pattern}"
            if self._loader.slots.are_taken(function_of(request.loader, flight), key):
                why += (
                    ", while the limit on concurrent loads was reached "
                    f"(max_loads={self._settings.max_loads})"
                )
            raise LoadTimeout(why)
        family.stale_served += 1

    def _from_copies(self, keys: Sequence[str], read: _Read) -> Sequence[str]:
        """Answers the keys that have a copy, and returns the rest."""
        copies = self._local.copies
        if copies.keys().isdisjoint(keys) or self._bus.has_unread():
            return keys
        # An eviction's notice can be late, so what a load builds on must be newer than its lock.
        oldest = read.outer[-1].began if read.outer else -math.inf
        rest = []
        for key in keys:
            copy, spec = copies.get(key), read.request.spec_of(key)
            if (
                copy is None
                or (now := perf_counter()) >= copy.usable_until
                or copy.true_at < oldest
                or not copy.serves(spec.tags)
                or not self._decode(key, copy.entry, spec, copy.family, read)
            ):
                rest.append(key)
                continue
            if key not in read.missed:
                copy.family.local_hits += 1
                self._local.arc.hits.append(key)
            if self._refresher.is_due(copy.entry, copy.expires_at - now):
                read.due[key] = (copy.entry, copy.family)
        return rest

    async def _look_up(
        self, flights: list[Flight], read: _Read, asks_redis: bool
    ) -> tuple[list[Flight], list[Flight]]:
        """Finishes the hits. Returns the misses to fill, and those that Redis cannot take."""
        asked: list[Flight] = []
        lockable: list[Flight] = []
        uncached: list[Flight] = []
        distrusted = self._local.distrusted
        for flight in flights:
            if flight.key in distrusted:
                flight.not_stored = Reason.REDIS_FAILED
                uncached.append(flight)
            else:
                asked.append(flight)
        if not (asks_redis and asked):
            return asked, uncached
        asked_at = perf_counter()
        for place, entry in enumerate(await self._store.read(asked)):
            flight = asked[place]
            if isinstance(entry, Exception) or flight.key in distrusted:
                flight.not_stored = Reason.REDIS_FAILED
                uncached.append(flight)
            elif entry and entry.fresh_s > 0 and entry.token != read.replacing.get(flight.key):
                flight.hit = True
                self._local.finish(flight, entry, asked_at, keep=True)
                if self._refresher.is_due(entry, entry.fresh_s):
                    read.due[flight.key] = (entry, flight.family)
            else:
                if entry and entry.fresh_s == OUTDATED and entry.kind != EMPTY:
                    read.replacing[flight.key] = entry.token
                    if not entry.tags.keys() >= set(flight.spec.tags):
                        self._telemetry.not_stored(flight.family, Reason.OTHER_TAGS)
                lockable.append(flight)
        return lockable, uncached

    async def _screen(
        self, flights: list[Flight], uncached: list[Flight], read: _Read
    ) -> list[Flight]:
        """Finishes the misses that a guard turns away, and returns those that may be stored."""
        ids = {f: asked for f in flights if (asked := _guarded_id(f.key, f.spec))}
        versions: dict[str, bytes] = {}
        if read.outer and (tags := {tag for flight in ids for tag in flight.spec.tags}):
            # The load around this one depends on them even if there is no row.
            versions = await self._store.claim_tags([*tags], read.request.ttl_s) or {}
        asked_at, storable = perf_counter(), list[Flight]()
        absent = dict(zip(ids, await self._guards.absent([*ids.values()]), strict=True))
        for flight in flights:
            spec = flight.spec
            if absent.get(flight):  # not stored, as such ids seldom come twice
                flight.family.turned_away += 1
                entry = _no_row(spec)._replace(tags=versions)
                self._local.finish(flight, entry, asked_at, keep=False)
                continue
            odd = flight in ids and self._guards.is_odd(ids[flight])
            if odd or (spec.has_odd_id and spec.has_odd_id(flight.key)):
                flight.not_stored = Reason.ODD_ID
            elif read.writing:
                flight.not_stored = Reason.BEING_WRITTEN
            else:
                flight.not_stored = self._loader.unshared.get(flight.key)
            (uncached if flight.not_stored else storable).append(flight)
        return storable

    def _decode(
        self, key: str, entry: Entry, spec: Spec, family: FamilyCounters, read: _Read
    ) -> bool:
        """An entry that is another function's, or of another shape, is noted for replacing."""
        began = perf_counter()
        try:
            read.values[key] = spec.form.value_of(entry)
        except Exception as error:
            reason = error.reason if isinstance(error, Unfit) else Reason.UNREADABLE
            self._telemetry.not_stored(family, reason)
            family.unreadable += 1
            read.replacing[key] = entry.token
            read.due.pop(key, None)
            self._local.drop_copy(key)
            return False
        if entry.kind != NOT_FOUND:
            family.decode_latency.add(perf_counter() - began)
        if read.outer:
            is_current = entry.fresh_s >= 0 and entry.tags.keys() >= set(spec.tags)
            pass_on_tags(read.outer, entry.tags if is_current else None)
        return True
