"""Fills misses: one process loads under a lease, and the others wait for its value."""

import math
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

from cachectl.client.codec import Decoder, Values
from cachectl.client.entry import FREE, NOT_FOUND, VALUE, Entry
from cachectl.client.errors import CacheUsageError, EncodeError, LoadFailed, RecursiveLoad
from cachectl.client.guard import GuardedId
from cachectl.client.local import Flight, LocalState
from cachectl.client.runtime import Runtime
from cachectl.client.settings import Settings
from cachectl.client.store import Step, Store

_FIRST_POLL_S, _LAST_POLL_S = 0.01, 0.1


@dataclass(slots=True)
class Request:
    """One call's arguments. With `batch`, the loader takes the missing keys and returns a dict."""

    loader: Callable[..., Any]
    batch: bool
    ttl_s: float
    decode: Decoder
    timeout_s: float
    family: str | None
    background: bool  # whether the loader may run again after the call has returned
    id_of: Callable[[str], GuardedId] | None = None  # by key, for a Bloom filter to judge
    # Tokens of stored values that this caller cannot decode, or wants to refresh.
    replacing: dict[str, bytes] = field(default_factory=dict)


# The loads that the current code runs inside. Each set is emptied when its loader returns,
# because a task that the loader started can outlive it.
_ENCLOSING: ContextVar[tuple[tuple["Loader", set[str]], ...]] = ContextVar("loads", default=())


@dataclass(eq=False, repr=False)
class Loader:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _values: Values
    _rng: random.Random

    def __post_init__(self) -> None:
        cap = self._settings.max_loads
        self.slots = self._runtime.slots(cap) if cap else None

    def refuse_recursion(self, keys: Sequence[str]) -> None:
        for loader, loading in _ENCLOSING.get():
            if loader is self and not loading.isdisjoint(keys):
                raise RecursiveLoad("a loader asked the cache for the key that it is loading")

    async def fill(
        self, leasable: list[Flight], uncached: list[Flight], request: Request, deadline: float
    ) -> None:
        """Land every flight. The `uncached` ones are loaded without a word to Redis."""
        flights = [*leasable, *uncached]
        try:
            await self._fill(leasable, uncached, request, deadline)
        finally:
            for flight in flights:
                if flight.entry is None:
                    self._local.land(flight, None, 0, keep=False)

    async def _fill(
        self, waiting: list[Flight], uncached: list[Flight], request: Request, deadline: float
    ) -> None:
        step: Step = "acquire"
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
                    if step == "acquire":
                        old_failures.add((flight.key, answer.token))
                    if await self._serve_stale([flight]):
                        continue
                    if (flight.key, answer.token) in old_failures:
                        waiting.append(flight)
                    else:
                        self._fail([flight], LoadFailed("the loader failed in another process"))
                else:
                    mine[flight] = answer.token if answer.status == "granted" else None
            # Load before waiting, so that two overlapping batches never wait for each other.
            if mine:
                await self._load_and_land(mine, request, deadline)
            if not waiting or perf_counter() >= deadline:
                return
            await wake.wait(min(poll_s, deadline - perf_counter()))
            step, poll_s = "wait", min(poll_s * 2, _LAST_POLL_S)

    async def _load_and_land(
        self, tokens: dict[Flight, bytes | None], request: Request, deadline: float
    ) -> None:
        leases = {flight: token for flight, token in tokens.items() if token}
        # A nested load works in its parent's slot; it would deadlock waiting for another.
        nested = any(loader is self and keys for loader, keys in _ENCLOSING.get())
        slots = None if nested else self.slots
        if slots and not await slots.take(deadline - perf_counter()):
            await self._store.release(leases)
            return
        try:
            try:
                began = perf_counter()
                entries = await self.load(tokens, request)
            finally:
                if slots:
                    slots.give()
        except Exception as error:
            await self._store.release(leases, pause_s=self._settings.failure_pause)
            served = await self._serve_stale(
                [] if isinstance(error, CacheUsageError) else [*leases]
            )
            self._fail([flight for flight in tokens if flight not in served], error)
            return
        except BaseException:
            await self._store.release(leases)
            raise
        committed_at = perf_counter()
        stored = await self.commit({flight: entries[flight] for flight in leases})
        for flight, entry in entries.items():
            if flight in stored:
                self._local.land(flight, entry, committed_at, keep=True)
            else:
                # A lost lease means an eviction, so only reads older than the load may share it.
                # With nothing to store there is no telling, and sharing shields the database.
                lost = flight in leases and entry.fresh_s > 0
                self._local.land(flight, entry, began if lost else math.inf, keep=False)

    async def load(
        self, tokens: Mapping[Flight, bytes | None], request: Request
    ) -> dict[Flight, Entry]:
        """Call the loader once, and encode its results."""
        keys = [flight.key for flight in tokens]
        families = {flight.family for flight in tokens}
        loading = set(keys)
        enclosing = _ENCLOSING.set((*_ENCLOSING.get(), (self, loading)))
        began = perf_counter()
        try:
            call = partial(request.loader, list(keys)) if request.batch else request.loader
            result = await self._runtime.call(call, next(iter(tokens)).give_up_at - began)
            took_s = perf_counter() - began
            found = _checked_batch(result, loading) if request.batch else {keys[0]: result}
            return {
                flight: self._entry(found.get(flight.key), token or b"", took_s, request)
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
            for family in families:
                family.loads += 1
                family.load_latency.add(perf_counter() - began)

    def _entry(self, value: Any, token: bytes, took_s: float, request: Request) -> Entry:
        if value is None:
            kind, payload, ttl_s = NOT_FOUND, b"", min(request.ttl_s, self._settings.not_found_ttl)
        else:
            kind, payload, ttl_s = VALUE, self._values.encode(value, request.decode), request.ttl_s
        fresh_s = self._settings.jittered(ttl_s, self._rng.random())
        return Entry(kind, FREE, took_s, token, payload, fresh_s)

    async def commit(self, entries: dict[Flight, Entry]) -> set[Flight]:
        """The flights whose entries were stored."""
        wanted = {flight: entry for flight, entry in entries.items() if entry.fresh_s}
        unwanted = {flight: entry.token for flight, entry in entries.items() if not entry.fresh_s}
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
