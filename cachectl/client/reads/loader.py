"""A miss: take the key's load lock or wait for its holder, run the loader, and store the value."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from cachectl.client.databases.watch import Watch
from cachectl.client.reads.loads import LOADS, RunningLoad, enclosing_loads, pass_on_tags
from cachectl.client.reads.request import Request
from cachectl.client.reads.slots import LoadSlots, function_of
from cachectl.client.runtime import Runtime
from cachectl.client.storage.local import Flight, LocalState
from cachectl.client.storage.store import Store
from cachectl.client.telemetry import FamilyCounters, Telemetry
from cachectl.client.values import not_found
from cachectl.client.values.forms import Content, Form, NoRow
from cachectl.errors import CacheError, CacheUsageError, EncodeError
from cachectl.protocol.entries import EMPTY, FREE, VALUE, Entry, Step
from cachectl.protocol.reasons import EXPLANATIONS, Reason
from cachectl.protocol.settings import Settings

Locks = dict[Flight, bytes | None]  # the token of each one's load lock, if it has one

_FIRST_POLL_S, _LAST_POLL_S = 0.01, 0.1
MOST_INHERITED_TAGS = 10_000  # a hit reads the record of each
_MOST_UNSHARED = 10_000
_NOT_GRANTED = {
    "marked": Reason.BEING_WRITTEN,
    "foreign": Reason.OTHER_TYPE,
    "unavailable": Reason.REDIS_FAILED,
}
# Stands in for the entry of a value that cannot be encoded.
_NO_ENTRY = Entry(EMPTY, FREE, 0, b"", b"", 0)


@dataclass(eq=False, repr=False)
class Loader:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _telemetry: Telemetry
    _rng: random.Random

    def __post_init__(self) -> None:
        self.slots = LoadSlots(self._settings, self._runtime)
        # The keys whose last value was for its caller alone, and whose next is likely to be too.
        # Their callers load side by side, since waiting for each other would gain them nothing.
        self.unshared: dict[str, Reason] = {}

    async def fill(
        self,
        lockable: list[Flight],
        uncached: list[Flight],
        request: Request,
        replacing: dict[str, bytes],
        deadline: float,
    ) -> None:
        """Finish every flight. The `uncached` ones are loaded without a word to Redis."""
        flights = [*lockable, *uncached]
        shared = [flight.key for flight in flights if isinstance(flight.author, tuple)]
        try:
            if any(map(self.slots.has_its_most, shared)):
                await self._runtime.signal().wait(min(_LAST_POLL_S, deadline - perf_counter()))
            else:
                await self._fill(lockable, uncached, request, replacing, deadline)
        finally:
            for flight in flights:
                if flight.entry is None:
                    self._local.finish(flight, None, 0, keep=False)

    async def _fill(
        self,
        waiting: list[Flight],
        uncached: list[Flight],
        request: Request,
        replacing: dict[str, bytes],
        deadline: float,
    ) -> None:
        step, poll_s = Step.ACQUIRE, _FIRST_POLL_S
        while True:
            # In place before the request, so that a load which ends just after it is heard.
            wake = self._runtime.signal()
            for flight in waiting:
                flight.wake = wake
            asked_at = perf_counter()
            answers = await self._store.acquire(step, waiting, replacing)
            mine: Locks = dict.fromkeys(uncached)
            asked, waiting, uncached = waiting, [], []
            for flight, answer in zip(asked, answers, strict=True):
                if answer.status == "fresh":
                    self._local.finish(flight, answer.entry, asked_at, keep=True)
                elif answer.status == "busy":
                    waiting.append(flight)
                elif answer.status == "failed":  # it waits out the `failure_pause`
                    if not await self._serve_stale([flight]):
                        waiting.append(flight)
                else:
                    flight.not_stored = _NOT_GRANTED.get(answer.status)
                    mine[flight] = answer.token if answer.status == "granted" else None
            # Load before waiting, so that two overlapping batches never wait for each other.
            if mine and not await self._load_and_finish(mine, request, deadline):
                return
            if not waiting or perf_counter() >= deadline:
                return
            await wake.wait(min(poll_s, deadline - perf_counter()))
            step, poll_s = Step.WAIT, min(poll_s * 2, _LAST_POLL_S)

    async def _load_and_finish(self, tokens: Locks, request: Request, deadline: float) -> bool:
        """False if the caller has no use for further keys."""
        locks = {flight: token for flight, token in tokens.items() if token}
        function = function_of(request.loader, next(iter(tokens)))
        # A nested load works in its caller's slot; it could deadlock waiting for another.
        needs_slot = not enclosing_loads()
        try:
            if needs_slot and not await self.slots.take(function, deadline - perf_counter()):
                await self._store.release(locks)
                return False
            try:
                began = perf_counter()
                entries = await self.load(tokens, request)
            finally:
                if needs_slot:
                    self.slots.give(function)
        except Exception as error:
            await self._store.release(locks, pause_s=self._settings.failure_pause)
            served = await self._serve_stale([] if isinstance(error, CacheUsageError) else [*locks])
            for flight in tokens.keys() - served:
                flight.error = error
            return len(served) == len(tokens)
        except BaseException:
            await self._store.release(locks)
            raise
        committed_at = perf_counter()
        await self.commit(entries)
        for flight, entry in entries.items():
            if flight.not_stored is None:
                # The commit did not look at the tags again.
                self._local.finish(flight, entry, began if entry.tags else committed_at, keep=True)
            elif flight.private:
                self._local.finish(flight, entry, -math.inf, keep=False)
            else:
                # A lost lock means an eviction, so only reads older than the load may share it.
                # With nothing to store there is no telling, and sharing shields the database.
                unlocked = flight.not_stored in (Reason.REDIS_FAILED, Reason.OTHER_TYPE)
                shares = flight.not_stored is Reason.NOT_FOUND or (unlocked and flight not in locks)
                self._local.finish(flight, entry, math.inf if shares else began, keep=False)
        return True

    async def load(
        self, tokens: Mapping[Flight, bytes | None], request: Request
    ) -> dict[Flight, Entry]:
        """Call the loader once, and encode its results."""
        flights, outer = list(tokens), enclosing_loads()
        named = list(dict.fromkeys(tag for flight in flights for tag in flight.spec.tags))
        needs_tags = bool(outer) or any(tokens.values())
        versions = await self._store.claim_tags(named, request.ttl_s) if needs_tags else {}
        pass_on_tags(outer, versions)  # now, since the load may fail and its caller go on
        watch = Watch(asynchronous=self._runtime.asynchronous)
        await watch.prepare(request.loader)
        load = RunningLoad(self, {flight.key for flight in flights}, watch)
        entries = await self._entries(flights, request, load, outer)

        private = await watch.saw_private_rows()
        for each in outer if private else ():
            each.watch.uses.private = True
        why_not = await self._why_not_stored(load, versions, any(tokens.values()), request.ttl_s)
        for flight, token in tokens.items():
            if private:
                flight.family.unshared_loads += 1
                flight.private, flight.not_stored = True, flight.not_stored or Reason.TRANSACTION
            elif reason := load.why_unshared(flight.spec.context):
                flight.private, flight.not_stored = True, reason
                self._note_unshared(flight.key, reason)
            else:
                flight.not_stored = flight.not_stored or why_not
            own = {tag: versions[tag] for tag in flight.spec.tags} if versions else {}
            entries[flight] = entries[flight]._replace(
                token=token or b"", tags=own | load.inherited
            )
        return entries

    async def _entries(
        self,
        flights: list[Flight],
        request: Request,
        load: RunningLoad,
        outer: Sequence[RunningLoad],
    ) -> dict[Flight, Entry]:
        keys, families = [flight.key for flight in flights], {flight.family for flight in flights}
        context = LOADS.set((*outer, load))
        try:
            # Encoding is watched too, since it runs a lazy query such as a QuerySet.
            with self.slots.running(keys), load.watch.listening([each.watch for each in outer]):
                found = await self._call(flights, request)
                took_s, entries = perf_counter() - load.began, {}
                for flight in flights:
                    flight.value = found.get(flight.key)
                    entries[flight] = self._entry_of(flight, request)._replace(load_s=took_s)
                return entries
        except Exception as error:
            for family in families:
                family.load_errors += 1
                if not isinstance(error, EncodeError):
                    is_no_row = isinstance(error, flights[0].spec.form.not_found)
                    reason = Reason.NOT_FOUND if is_no_row else Reason.RAISED
                    self._telemetry.not_stored(family, reason)
            raise
        finally:
            load.running = False
            LOADS.reset(context)
            for family in families:
                family.loads += 1
                family.load_latency.add(perf_counter() - load.began)

    def _entry_of(self, flight: Flight, request: Request) -> Entry:
        form = flight.spec.form
        self.unshared.pop(flight.key, None)
        try:
            content = form.content(flight.value)
        except EncodeError as error:
            self.cannot_store(flight.family, error)
            flight.private, flight.not_stored = True, Reason.UNSTORABLE
            self._note_unshared(flight.key, Reason.UNSTORABLE)
            return _NO_ENTRY
        flight.value, entry = content.copy, self.entry(content, form, request.ttl_s)
        # Its own function would raise, and a batch cannot say what.
        unsayable = request.batch and flight.value is None and form.not_found
        return entry._replace(fresh_s=0) if unsayable else entry

    def cannot_store(self, family: FamilyCounters, error: EncodeError) -> None:
        family.encode_errors += 1
        self._telemetry.not_stored(family, Reason.UNSTORABLE, f"Here, {error}.")
        if self._settings.strict:
            hint = EXPLANATIONS[Reason.UNSTORABLE].change
            raise EncodeError(str(error), hint) from error.__cause__

    def _note_unshared(self, key: str, reason: Reason) -> None:
        if len(self.unshared) >= _MOST_UNSHARED:
            self.unshared.clear()
        self.unshared[key] = reason

    async def _call(self, flights: list[Flight], request: Request) -> Mapping[str, Any]:
        """The loader's values, by key."""
        keys, limit_s = [flight.key for flight in flights], flights[0].give_up_at - perf_counter()
        if request.batch:
            return _checked_batch(
                await self._runtime.call(partial(request.loader, [*keys]), limit_s), keys
            )
        try:
            return {keys[0]: await self._runtime.call(request.loader, limit_s)}
        except flights[0].spec.form.not_found as error:
            if isinstance(error, CacheError) or not not_found.fits(error):
                raise
            return {keys[0]: NoRow(error)}

    async def _why_not_stored(
        self, load: RunningLoad, versions: dict[str, bytes] | None, has_locks: bool, ttl_s: float
    ) -> Reason | None:
        """As far as tags tell. It makes inherited ones outlive the new entry."""
        if versions is None:
            return Reason.BEING_WRITTEN
        if load.outdated:
            return Reason.EVICTED_MEANWHILE
        if not (load.inherited and has_locks):
            return None
        if len(load.inherited) > MOST_INHERITED_TAGS:
            return Reason.TOO_MANY_TAGS
        current = await self._store.claim_tags([*load.inherited], ttl_s)
        return None if current == load.inherited else Reason.EVICTED_MEANWHILE

    def entry(self, content: Content, form: Form, ttl_s: float) -> Entry:
        kind, payload, repairs, _ = content
        ttl_s = ttl_s if kind == VALUE else min(ttl_s, self._settings.not_found_ttl)
        fresh_s = self._settings.jittered(ttl_s, self._rng.random())
        return Entry(kind, FREE, 0, b"", payload, fresh_s, form.stamp, repairs)

    async def commit(self, entries: dict[Flight, Entry]) -> None:
        """Stores what may be stored, gives the other locks back, and counts why."""
        locked = {flight: entry for flight, entry in entries.items() if entry.token}
        await self._store.release({f: entry.token for f, entry in locked.items() if f.not_stored})
        no_rows = {f: e.token for f, e in locked.items() if not (f.not_stored or e.fresh_s)}
        for flight in no_rows:
            flight.not_stored = Reason.NOT_FOUND
        await self._store.release(no_rows, discard=True)
        await self._store.commit({f: entry for f, entry in locked.items() if not f.not_stored})
        for flight in entries:
            if flight.not_stored and flight.not_stored is not Reason.UNSTORABLE:  # that is counted
                self._telemetry.not_stored(flight.family, flight.not_stored)

    async def _serve_stale(self, flights: list[Flight]) -> Collection[Flight]:
        asked_at = perf_counter()
        stale = await self._store.read_stale(flights)
        for flight, entry in stale.items():
            self._local.finish(flight, entry, asked_at, keep=False)
        return stale


def _checked_batch(result: Any, asked: list[str]) -> Mapping[str, Any]:
    """A dict keyed by ids rather than by keys would otherwise cache every key as not found."""
    if not isinstance(result, Mapping):
        raise CacheUsageError(f"the batch loader returned a {type(result).__name__}, not a dict")
    if not set(asked).issuperset(result):
        raise CacheUsageError(
            "the batch loader returned a key that it was not given",
            "Return a dict that maps the cache keys the loader was given to their values.",
        )
    return result
