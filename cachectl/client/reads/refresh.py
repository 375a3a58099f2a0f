"""Refresh-ahead: XFetch picks the moment, and the lock picks the process."""

import math
import random
from dataclasses import dataclass, field
from time import perf_counter

from cachectl.client.databases.django import leaving_no_connection
from cachectl.client.reads.loader import Loader
from cachectl.client.reads.loads import LOADS
from cachectl.client.reads.request import Request
from cachectl.client.reads.slots import function_of
from cachectl.client.runtime import STATE_LOCK, Job, Runtime
from cachectl.client.storage.local import Flight, LocalState
from cachectl.client.storage.store import Store
from cachectl.client.telemetry import FamilyCounters, Telemetry
from cachectl.errors import EncodeError
from cachectl.protocol.entries import AWAITED, LOADING, Entry, Step
from cachectl.protocol.settings import Settings

Due = dict[str, tuple[Entry, FamilyCounters]]  # the hits that should be refreshed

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

    async def refresh(self, due: Due, request: Request, deadline: float) -> dict[Flight, Entry]:
        """The new entries that the caller has loaded. It keeps its old value for the rest."""
        with STATE_LOCK:
            if self._settings.singleflight:
                due = {key: each for key, each in due.items() if key not in self._under_way}
            self._under_way.update(due)
        if not due:
            return {}
        give_up_at = perf_counter() + max(request.timeout_s, self._settings.load_timeout)
        old_tokens: dict[Flight, bytes] = {}
        for key, (entry, family) in due.items():
            flight = Flight(key, request.spec_of(key), family, give_up_at)
            flight.flags = self._local.flags_of(flight.spec.tags)
            old_tokens[flight] = entry.token
        loaded: dict[Flight, Entry] = {}
        job = self._in_a_slot(old_tokens, request, loaded)
        if request.background:
            self._runtime.spawn(self._apart_from_the_caller(job))
            return {}
        await self._runtime.attend(job, deadline - perf_counter())
        return loaded

    async def _apart_from_the_caller(self, job: Job) -> None:
        LOADS.set(())
        await leaving_no_connection(job, self._runtime)

    async def _in_a_slot(
        self, old_tokens: dict[Flight, bytes], request: Request, loaded: dict[Flight, Entry]
    ) -> None:
        slots, function = self._loader.slots, function_of(request.loader, next(iter(old_tokens)))
        try:
            if await slots.take(function, 0):  # with none free, misses need the database more
                try:
                    loaded |= await self._load(old_tokens, request)
                finally:
                    slots.give(function)
        finally:
            with STATE_LOCK:
                for flight in old_tokens:
                    self._under_way.discard(flight.key)
                    self._local.drop_copy(flight.key)

    async def _load(self, old_tokens: dict[Flight, bytes], request: Request) -> dict[Flight, Entry]:
        flights = list(old_tokens)
        replacing = {flight.key: token for flight, token in old_tokens.items()}
        answers = await self._store.acquire(Step.REFRESH, flights, replacing)
        locks = {
            flight: answer.token
            for flight, answer in zip(flights, answers, strict=True)
            if answer.status == "granted"
        }
        if not locks:
            return {}
        for flight in locks:
            flight.family.refreshes += 1
        try:
            entries = await self._loader.load(locks, request)
            await self._loader.commit(entries)
        except Exception as error:
            if isinstance(error, EncodeError) and self._settings.strict:
                await self._store.release(locks)
                raise
            # Only its type: a database's message can quote a row.
            self._telemetry.warn(
                f"A refresh of {flights[0].family.pattern} failed with {type(error).__name__}"
            )
            await self._store.release(locks, pause_s=self._settings.failure_pause)
            return {}
        except BaseException:
            await self._store.release(locks)
            raise
        return entries
