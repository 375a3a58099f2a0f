"""A read: the in-process tier, then one flight a key to Redis, then the loader."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from cachectl.client.entry import FREE, NOT_FOUND, Entry
from cachectl.client.errors import LoadTimeout
from cachectl.client.guard import GuardedId, checked_ids
from cachectl.client.guarding import Guards
from cachectl.client.loading import Loader, Request
from cachectl.client.local import Flight, LocalState
from cachectl.client.refresh import Due, Refresher
from cachectl.client.runtime import Runtime
from cachectl.client.settings import Settings
from cachectl.client.store import Store
from cachectl.client.telemetry import Family, Telemetry

_NO_ROW = Entry(NOT_FOUND, FREE, 0, b"", b"", 0)


@dataclass(eq=False, repr=False)
class Reader:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _loader: Loader
    _refresher: Refresher
    _guards: Guards
    _distrusted: Container[str]  # the keys whose eviction Redis has yet to confirm
    _telemetry: Telemetry

    async def read(self, keys: Sequence[str], request: Request) -> dict[str, Any]:
        began = now = perf_counter()
        deadline = began + request.timeout_s
        patience_s = max(request.timeout_s, self._settings.load_timeout)
        self._loader.refuse_recursion(keys)
        values: dict[str, Any] = {}
        missed: set[str] = set()
        while True:
            boarded: list[tuple[Flight, bool]] = []
            led: list[Flight] = []
            due: Due = {}
            try:
                for key in self._from_copies(keys, request, values, missed, due):
                    family = self._telemetry.family_for(key, request.family)
                    flight, leads = self._local.board(key, family, now, now + patience_s)
                    boarded.append((flight, leads))
                    if leads:
                        led.append(flight)
                leasable, uncached = await self._look_up(led, request, due) if led else ([], [])
                if leasable and request.id_of:
                    ids = checked_ids([request.id_of(flight.key) for flight in leasable])
                    leasable = await self._turn_away(leasable, ids)
            except BaseException:
                for flight in led:
                    self._local.land(flight, None, 0, keep=False)
                raise
            if leasable or uncached:
                await self._runtime.shield(self._loader.fill(leasable, uncached, request, deadline))
            if due:
                await self._refresher.start(due, request)

            keys = []
            for flight, leads in boarded:
                if flight.entry is None:
                    await flight.landed.wait(deadline - perf_counter())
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
                elif perf_counter() < deadline:
                    keys.append(flight.key)
                else:
                    await self._give_up(flight, request, values)
            if not keys:
                return values
            now = perf_counter()

    async def _give_up(self, flight: Flight, request: Request, values: dict[str, Any]) -> None:
        """At the deadline: a stale value where that is allowed, or else the error."""
        key, family = flight.key, flight.family
        family.timeouts += 1
        stale = await self._store.read_stale([] if key in self._distrusted else [flight])
        if not stale or not self._decode(key, stale[flight], family, request, values):
            raise LoadTimeout(f"waited {request.timeout_s:g} s for a value of {family.pattern}")
        family.stale_served += 1

    def _from_copies(
        self,
        keys: Sequence[str],
        request: Request,
        values: dict[str, Any],
        missed: set[str],
        due: Due,
    ) -> list[str]:
        """Adds to `values` and `due`, and returns the keys that have no copy."""
        rest = []
        for key in keys:
            copy = self._local.copies.get(key)
            if (
                copy is None
                or (now := perf_counter()) >= copy.usable_until
                or not self._decode(key, copy.entry, copy.family, request, values)
            ):
                rest.append(key)
                continue
            if key not in missed:
                copy.family.local_hits += 1
            if self._refresher.is_due(copy.entry, copy.expires_at - now):
                due[key] = (copy.entry, copy.family)
        return rest

    async def _look_up(
        self, flights: list[Flight], request: Request, due: Due
    ) -> tuple[list[Flight], list[Flight]]:
        """Lands the hits. Returns the misses: those to fill, and those that Redis cannot take."""
        asked: list[Flight] = []
        leasable: list[Flight] = []
        uncached: list[Flight] = []
        for flight in flights:
            (uncached if flight.key in self._distrusted else asked).append(flight)
        asked_at = perf_counter()
        found = await self._store.read(asked) if asked else []
        for flight, entry in zip(asked, found, strict=True):
            if isinstance(entry, Exception):
                uncached.append(flight)
            elif entry and entry.fresh_s > 0 and entry.token != request.replacing.get(flight.key):
                flight.hit = True
                self._local.land(flight, entry, asked_at, keep=True)
                if self._refresher.is_due(entry, entry.fresh_s):
                    due[flight.key] = (entry, flight.family)
            else:
                leasable.append(flight)
        return leasable, uncached

    async def _turn_away(self, flights: list[Flight], ids: list[GuardedId]) -> list[Flight]:
        """Returns those that may have a row. Nothing is stored, as such ids seldom come twice."""
        asked_at, rest = perf_counter(), []
        for flight, absent in zip(flights, await self._guards.absent(ids), strict=True):
            if absent:
                flight.family.turned_away += 1
                self._local.land(flight, _NO_ROW, asked_at, keep=False)
            else:
                rest.append(flight)
        return rest

    def _decode(
        self, key: str, entry: Entry, family: Family, request: Request, values: dict[str, Any]
    ) -> bool:
        """A payload that does not decode, say after a change of type, is marked for replacing."""
        if entry.kind == NOT_FOUND:
            values[key] = None
            return True
        began = perf_counter()
        try:
            values[key] = request.decode(entry.payload)
        except Exception:
            family.unreadable += 1
            request.replacing[key] = entry.token
            self._local.drop_copy(key)
            return False
        family.decode_latency.add(perf_counter() - began)
        return True
