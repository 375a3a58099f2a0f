"""Evicts keys, again after a delay if asked, and replays what Redis did not confirm."""

import heapq
import itertools
import logging
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from time import perf_counter

from cachectl.client.guard.bloom_guard import GuardedId
from cachectl.client.guard.lookup import Guards
from cachectl.client.keys.given import Eviction
from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.storage.bus import Bus, bus_denied
from cachectl.client.storage.evicting import MOST_AT_ONCE, evict_at_once
from cachectl.client.storage.local import LocalState
from cachectl.client.storage.policy import EvictionPolicy
from cachectl.client.storage.store import SCRIPT
from cachectl.client.telemetry import FamilyCounters, Telemetry, describe
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import Lane
from cachectl.client.transport.router import Router
from cachectl.errors import InvalidationFailed
from cachectl.protocol import bus, names
from cachectl.protocol.entries import Step
from cachectl.protocol.faults import Refusal
from cachectl.protocol.settings import Settings

log = logging.getLogger("cachectl.client")

Stores = dict[str, tuple[int | bytes, bytes]]  # by key: the TTL in milliseconds, and the entry

_BATCH = 500
_CLOSING_WAIT_S = 5
_AT_ONCE = 100  # so many evictions reach one server together, and no load fits between them


def mark_life_ms(settings: Settings) -> int:
    """Three leases: it must outlast a commit that was sent just before its writer died."""
    return round(3 * settings.lease * 1000) + 1


class Invalidator:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        router: Router,
        local: LocalState,
        channel: Bus,
        guards: Guards,
        telemetry: Telemetry,
        policy: EvictionPolicy,
        recent: OrderedDict[str, float],
    ) -> None:
        self._settings = settings
        self._runtime = runtime
        self._router = router
        self._local = local
        self._bus = channel
        self._guards = guards
        self._telemetry = telemetry
        self.pending = local.distrusted
        self.delayed: list[tuple[float, str]] = []  # a heap
        self._policy = policy
        self.recent = recent  # when each key was last evicted

    def doubt_recent(self) -> None:
        """A new primary may lack the last evictions, so they are sent again."""
        with STATE_LOCK:
            self.pending.update(dict.fromkeys(self.recent, object()))
            self._local.reset()

    def _remember(self, keys: Sequence[str]) -> None:
        now, recent = perf_counter(), self.recent
        with STATE_LOCK:
            for key in keys if self._settings.replay_window else ():
                recent[key] = now
                recent.move_to_end(key)
            while len(recent) > self._settings.max_pending_invalidations:
                recent.popitem(last=False)

    def forget(self, key: str) -> None:
        """It has a newer value, which a late eviction would take."""
        if self.pending or self.recent:
            with STATE_LOCK:
                self.pending.pop(key, None)
                self.recent.pop(key, None)

    def forget_old(self) -> None:
        since = perf_counter() - self._settings.replay_window
        with STATE_LOCK:
            while not self._router.breaker_open and next(iter(self.recent.values()), since) < since:
                self.recent.popitem(last=False)

    async def add_ids(self, ids: Sequence[GuardedId]) -> str | None:
        return await self._guards.add(ids) if ids else None

    async def mark(self, keys: Sequence[str], token: bytes, life_ms: int, first: bool) -> bool:
        """Evict, and leave the writer's mark in each key's place. Whether Redis confirmed it."""
        unconfirmed = set(keys)
        self._remember(keys)
        try:
            await self._policy.current()
            for start in range(0, len(keys), _BATCH):
                batch = keys[start : start + _BATCH]
                failed = await self._evict(batch, "eviction", token, life_ms, first=first)
                unconfirmed -= {*batch} - failed.keys()
        finally:
            self.queue([*unconfirmed])
            self._local.evict(keys)
        return not unconfirmed

    async def invalidate(
        self, eviction: Eviction, again_s: float, token: bytes = b"", stores: Stores | None = None
    ) -> bool:
        """With a writer's `token`, its marks go too, or give way to what it `stores`."""
        families = {key: self._telemetry.family_for(key, f) for key, f in eviction.families.items()}
        with self._telemetry.tracing.span("evict", (f.pattern for f in families.values())) as span:
            is_confirmed = await self._invalidate(eviction, families, again_s, token, stores)
            span["outcome"] = "evicted" if is_confirmed else "error"
        return is_confirmed

    async def _invalidate(
        self,
        eviction: Eviction,
        families: Mapping[str, FamilyCounters],
        again_s: float,
        token: bytes,
        stores: Stores | None,
    ) -> bool:
        keys = eviction.keys
        self._remember(keys)
        for each in families.values():
            each.invalidations += 1
        if again_s:
            with STATE_LOCK:
                for key in keys:
                    heapq.heappush(self.delayed, (perf_counter() + again_s, key))
        faults: Mapping[str, Exception | None] = dict.fromkeys(keys)
        try:
            # First, or a read between the two steps would be turned away.
            problem = await self.add_ids(eviction.ids)
            if not token and await self._evict_at_once(keys):
                faults = {}
            elif token or len(families) < 2 or not self._settings.mark_writes:
                faults = await self._evict_all(keys, token, stores=stores)
            else:
                faults = await self._evict_together(keys)
        finally:
            # Also on cancellation. The local step comes last, since until Redis has dropped
            # the value a read can bring it back.
            lost = self.queue([*faults])
            self._local.evict(keys)
        for key in faults.keys() & families.keys():
            families[key].failed_invalidations += 1
        if faults:
            key, fault = next(iter(faults.items()))
            assert fault is not None
            family = families.get(key) or self._telemetry.family_for(key, None)
            problem = f"could not evict {family.pattern}: {describe(fault)}"
        if problem is None:
            return True
        if lost:
            raise InvalidationFailed(
                problem, "Too many evictions are pending, so this one will NOT be retried."
            )
        if self._settings.raise_on_failed_invalidation:
            raise InvalidationFailed(
                problem, "This process retries until Redis confirms the eviction."
            )
        self._telemetry.warn(f"Will retry; {problem}")
        return False

    async def _evict_at_once(self, keys: Sequence[str]) -> bool:
        """After any fault, the long way finds out more, and follows a failover."""
        whole = self._local.namespace.names(keys)
        batches = [whole]
        # An entry inherits the tags of what it is built from, so tags need not go at one instant.
        if len(whole) > MOST_AT_ONCE and all(name.startswith(names.TAG_PREFIX) for name in whole):
            batches = [whole[at : at + MOST_AT_ONCE] for at in range(0, len(whole), MOST_AT_ONCE)]
        for batch in batches:
            announcement = self._bus.channel, bus.message("evict", batch, self._bus.origin)
            if await evict_at_once(self._router, batch, "normal", announcement) is not True:
                return False
        return True

    async def _evict_together(self, keys: Sequence[str]) -> dict[str, Exception]:
        """One entry may be built from another. If it went first, a load could build it again
        from the other's old value. So none may be stored until all have gone."""
        if len(keys) <= _AT_ONCE and self._router.is_standalone:
            faults = await self._evict_all(keys)
            if self._router.is_standalone:  # or it has just turned out to be a cluster
                return faults
        token = os.urandom(8)
        await self._evict_all(keys, token, mark_life_ms(self._settings))
        return await self._evict_all(keys, token)

    async def _evict_all(
        self,
        keys: Sequence[str],
        token: bytes = b"",
        life_ms: int = 0,
        stores: Stores | None = None,
    ) -> dict[str, Exception]:
        faults: dict[str, Exception] = {}
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            faults |= await self._evict(batch, "eviction", token, life_ms, stores=stores)
        return faults

    async def catch_up(self, horizon_s: float = 0) -> None:
        """Send the delayed evictions that are due within `horizon_s`, and replay failed ones."""
        while True:
            due: list[str] = []
            with STATE_LOCK:
                limit = perf_counter() + horizon_s
                while self.delayed and self.delayed[0][0] <= limit and len(due) < _BATCH:
                    due.append(heapq.heappop(self.delayed)[1])
                # They may pass the bound: their callers are gone and cannot be told.
                self.pending.update(dict.fromkeys(due, object()))
                marks = dict(itertools.islice(self.pending.items(), _BATCH))
            if not marks:
                return
            failed = await self._evict([*marks], "normal")
            with STATE_LOCK:
                self._local.evict([*due, *(key for key in marks if key not in failed)])
                for key, mark in marks.items():
                    if self.pending.get(key) is mark:
                        del self.pending[key]
                        if key in failed:  # to the back, or a dead shard would starve the rest
                            self.pending[key] = mark
            if failed and len(due) < _BATCH:
                return

    async def finish(self) -> None:
        """The last chance, when the cache closes."""
        if self.delayed:
            wait_s = max(self.delayed)[0] - perf_counter()
            if wait_s > _CLOSING_WAIT_S:
                log.warning("Closing: delayed evictions are sent up to %.0f s early", wait_s)
            await self._runtime.signal().wait(min(wait_s, _CLOSING_WAIT_S))
        if self.pending and self._router.breaker_open:
            await self._evict([next(iter(self.pending))], "eviction")
        await self.catch_up(float("inf"))
        if self.pending:
            log.error(
                "The cache closed with %d evictions that Redis never confirmed; those keys may be "
                "stale until they expire",
                len(self.pending),
            )

    def queue(self, keys: list[str]) -> bool:
        """Whether any did not fit."""
        lost = False
        with STATE_LOCK:
            for key in keys:
                room = len(self.pending) < self._settings.max_pending_invalidations
                if room or key in self.pending:
                    self.pending[key] = object()
                else:
                    lost = True
        return lost

    async def _evict(
        self,
        keys: Sequence[str],
        lane: Lane,
        token: bytes = b"",
        life_ms: int = 0,
        *,
        first: bool = False,
        stores: Stores | None = None,
    ) -> dict[str, Exception]:
        """Delete, and only then announce: a listener must not read the old value back."""
        step = names.step(Step.MARK if life_ms else Step.EVICT)
        policy, name = self._policy.known, self._local.namespace.name
        calls: list[Command] = [
            (name(key).encode(), names.step(Step.WRITE), token, 0, *stores[key], policy)
            if stores and key in stores
            else (name(key).encode(), step, token, life_ms, int(first), policy)
            for key in keys
        ]
        replies = await SCRIPT.run(self._router, calls, lane)
        # The script spares other writers' marks. Where it is not allowed, there are none.
        if not life_ms and any(isinstance(r, Refusal) and r.barred("EVAL") for r in replies):
            replies = await self._router.execute([(b"DEL", call[0]) for call in calls], lane)
        faults = {k: r for k, r in zip(keys, replies, strict=True) if isinstance(r, Exception)}
        deleted = [key for key in keys if key not in faults]
        if deleted:
            message = bus.message("evict", [*map(name, deleted)], self._bus.origin)
            reply = await self._router.publish(
                self._bus.channel, message, name(deleted[0]).encode()
            )
            # If it cannot publish it cannot subscribe either, so it keeps no copies.
            if isinstance(reply, Refusal) and reply.barred("PUBLISH"):
                if self._settings.bus:
                    self._telemetry.setup_failed(bus_denied(reply))
            elif isinstance(reply, Exception):
                faults.update(dict.fromkeys(deleted, reply))
        return faults
