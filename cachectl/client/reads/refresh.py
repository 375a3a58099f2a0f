"""Refresh-ahead: XFetch picks the moment, and the lock picks the process."""

import math
import random
from dataclasses import dataclass, field, replace
from time import perf_counter

from cachectl.client.reads.reading import Due, Loader, Request
from cachectl.client.reads.transactions import leaving_no_connection
from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.storage.local import Flight, LocalState
from cachectl.client.storage.store import Store
from cachectl.client.telemetry import Telemetry
from cachectl.protocol.entries import AWAITED, LOADING, Entry, Step
from cachectl.protocol.settings import Settings

_LONGEST_DRAW = 37  # -ln(u), for the smallest u that 53 random bits give


@dataclass(eq=False, repr=False)
class Refresher:
    _settings: Settings
    _runtime: Runtime
    _store: Store
    _local: LocalState
    _loader: Loader
    _telemetry: Telemetry
    _rng: random.Random
    _under_way: set[str] = field(default_factory=set)

    def is_due(self, entry: Entry, left_s: float) -> bool:
        """The nearer the expiry and the slower the loader, the likelier."""
        scale_s = self._settings.beta * entry.load_s
        if left_s > _LONGEST_DRAW * scale_s:
            return False
        if self._settings.lock and entry.lock in (LOADING, AWAITED):
            return False
        return -scale_s * math.log(1 - self._rng.random()) > left_s

    async def start(self, due: Due, request: Request) -> None:
        # A caller that lacks an entry's tags would store it again without them.
        due = {k: d for k, d in due.items() if all(map(request.tags.__contains__, d[0].tags))}
        with STATE_LOCK:
            if self._settings.singleflight:
                due = {key: each for key, each in due.items() if key not in self._under_way}
            self._under_way.update(due)
        if not due:
            return
        give_up_at = perf_counter() + self._settings.load_timeout
        flights = [Flight(key, family, give_up_at) for key, (_, family) in due.items()]
        for flight in flights:
            self._local.tag(flight, request.tags)
        tokens = {key: entry.token for key, (entry, _) in due.items()}
        job = self._in_a_slot(flights, replace(request, replacing=tokens))
        if self._loader.borrows(request):
            await job
        else:
            self._runtime.spawn(leaving_no_connection(job, self._runtime))

    async def _in_a_slot(self, flights: list[Flight], request: Request) -> None:
        slots = self._loader.slots
        try:
            if not slots:
                await self._refresh(flights, request)
            elif await slots.take(0):  # with none free, misses need the database more
                try:
                    await self._refresh(flights, request)
                finally:
                    slots.give()
        finally:
            with STATE_LOCK:
                for flight in flights:
                    self._under_way.discard(flight.key)
                    self._local.drop_copy(flight.key)

    async def _refresh(self, flights: list[Flight], request: Request) -> None:
        answers = await self._store.acquire(Step.REFRESH, flights, request.replacing)
        locks = {
            flight: answer.token
            for flight, answer in zip(flights, answers, strict=True)
            if answer.status == "granted"
        }
        if not locks:
            return
        for flight in locks:
            flight.family.refreshes += 1
        try:
            await self._loader.commit(await self._loader.load(locks, request))
        except Exception as error:
            # Only its type: a database's message can quote a row.
            self._telemetry.warn(
                f"A refresh of {flights[0].family.pattern} failed with {type(error).__name__}"
            )
            await self._store.release(locks, pause_s=self._settings.failure_pause)
        except BaseException:
            await self._store.release(locks)
            raise
