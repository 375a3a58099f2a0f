"""Wires the parts together for one process or event loop, and runs their background work."""

import contextvars
import logging
import random
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cachectl.client.counters.sums import CounterSpec, Sums
from cachectl.client.guard.lookup import Guards
from cachectl.client.published import Publisher
from cachectl.client.reads.loader import Loader
from cachectl.client.reads.reader import Reader
from cachectl.client.reads.refresh import Refresher
from cachectl.client.runtime import STATE_LOCK, Job, Runtime, Signal, may_keep_threads
from cachectl.client.storage.bus import Bus
from cachectl.client.storage.local import LocalState
from cachectl.client.storage.store import Store
from cachectl.client.storage.tracking import Tracker
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.router import Router
from cachectl.client.transport.target import Target
from cachectl.client.writes.invalidation import Invalidator
from cachectl.client.writes.writing import Marks
from cachectl.protocol.reports import Stats
from cachectl.protocol.settings import Settings

log = logging.getLogger("cachectl.client")

_TICK_S = 0.1
_CLOSING_S = 30


@dataclass
class Shared:
    """What all the cores of one cache have in common, and what outlasts each."""

    telemetry: Telemetry
    counters: Mapping[str, CounterSpec]
    pending: dict[str, object] = field(default_factory=dict)  # see `LocalState.distrusted`
    recent: OrderedDict[str, float] = field(default_factory=OrderedDict)  # see `Invalidator`
    filters: dict[bytes, Any] = field(default_factory=dict)  # see `Guards.known`
    flushes_paused: bool = False

    def for_a_child(self) -> "Shared":
        """It counts from zero, and also sends its parent's evictions, since that may end first."""
        return replace(self, telemetry=Telemetry())


class Core:
    """Opens no connection and starts no thread until `launch`."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        runtime: Runtime,
        rng: random.Random,
        shared: Shared,
        stats: Callable[[], Callable[[], Stats] | None],
    ) -> None:
        self._shared = shared
        self._settings = settings
        self._runtime = runtime
        self.telemetry = telemetry = shared.telemetry
        self.prefix, self.tracing = settings.prefix, telemetry.tracing
        db, replay = target.address.db, self._replay if settings.replay_window else None
        self.router = router = Router(target, settings, runtime, telemetry, replay)
        self.local = local = LocalState(settings, runtime, shared.pending)
        self.bus = bus = Bus(db, settings, runtime, local, telemetry)
        self.store = store = Store(router, db, settings, local, telemetry)
        self.guards = guards = Guards(router, settings, runtime, db, self._repeat)
        guards.known = shared.filters
        self.invalidator = Invalidator(
            settings, runtime, router, local, bus, guards, telemetry, store.policy, shared.recent
        )
        self.marks = Marks(settings, self.invalidator)
        self.tracker = Tracker(settings, runtime, router, store, local)
        self.loader = loader = Loader(settings, runtime, store, local, telemetry, rng)
        refresher = Refresher(settings, runtime, store, local, loader, telemetry, rng)
        self.reader = Reader(
            settings, runtime, store, local, bus, loader, refresher, guards, telemetry, self._start
        )
        self._publisher = Publisher(settings, router, stats, telemetry)
        self.stop = runtime.signal()
        self._finished: Signal | None = None
        self.closed = self._closing = False
        self.loop_thread: int | None = None  # the last to run its event loop, if it has one
        self._sums: dict[str, Sums] = {}
        self._ends: list[Signal] = []
        self._works_behind = may_keep_threads()

    def _replay(self) -> None:
        self.invalidator.doubt_recent()

    def launch(self) -> None:
        if self._finished is None and self._settings.enabled:
            self._start_background_work()

    def _start_background_work(self) -> None:
        if self._finished is not None or self.closed or not self._works_behind:
            return
        with STATE_LOCK:
            first = self._finished is None
            if first:
                self._finished = self._runtime.signal()
        if first:
            # An empty context, or the first caller's request would live as long as the cache.
            contextvars.Context().run(self._runtime.spawn, self._run())

    def sums(self, spec: CounterSpec) -> Sums:
        sums = self._sums.get(spec.name)
        if sums is None:
            self._start_background_work()
            made = Sums(spec, self._settings, self._runtime, self.router, self.telemetry)
            if (sums := self._sums.setdefault(spec.name, made)) is made:
                interval_s = min(_TICK_S, self._settings.lease / 6)
                self._repeat(interval_s, lambda: made.tick(flushes=not self._shared.flushes_paused))
        sums.spec = spec
        return sums

    def _repeat(self, interval_s: float, work: Callable[[], Awaitable[None]]) -> None:
        if self._works_behind:
            self._ends.append(contextvars.Context().run(self._spawn, self._every(interval_s, work)))

    async def finish_counters(self, *, last: bool) -> None:
        self._closing = True
        for sums in list(self._sums.values()):
            await sums.finish(last=last)

    async def _start(self) -> None:
        self.launch()
        if self._settings.bus and self._finished and not self.closed:
            # Or the first values would miss the in-process tier.
            await self.bus.tried.wait(self._settings.redis_timeout)
        self.reader.start = None

    async def close(self) -> None:
        await self.finish_counters(last=True)
        self.closed = True
        self.stop.set()
        if self._finished:
            await self._finished.wait(_CLOSING_S)
        self.local.reset(trusted=False)

    def _jobs(self) -> list[Job]:
        """Separate loops, so that a frozen shard's probes never make a lock lapse."""
        settings = self._settings
        jobs = [
            self._every(min(_TICK_S, settings.lease / 6), self.store.renew_due),
            self._every(_TICK_S, self._upkeep),
        ]
        if settings.bus:
            jobs.append(self.bus.listen(self.router, self.stop))
        if settings.publish_interval:
            jobs.append(self._every(settings.publish_interval, self._publisher.publish))
        return jobs

    async def _run(self) -> None:
        ends = [self._spawn(job) for job in self._jobs()] if self._settings.enabled else []
        try:
            while not await self.stop.wait(3600):
                pass
            for ended in [*ends, *self._ends]:
                await ended.wait(_CLOSING_S)
            await self.tracker.finish(_CLOSING_S)
        finally:
            # Also reached when an event loop ends and cancels its tasks.
            try:
                await self.finish_counters(last=True)
                await self.guards.finish()
                await self.invalidator.finish()
                await self._publisher.withdraw()
            finally:
                await self.router.close()
                assert self._finished is not None
                self._finished.set()

    def _spawn(self, job: Job) -> Signal:
        ended = self._runtime.signal()

        async def watched() -> None:
            try:
                await job
            finally:
                ended.set()

        self._runtime.spawn(watched())
        return ended

    async def _every(self, interval_s: float, work: Callable[[], Awaitable[None]]) -> None:
        wait_s = min(interval_s, _TICK_S)
        while not await self.stop.wait(wait_s):
            wait_s = interval_s
            try:
                await work()
            except Exception:
                log.exception("The cache's background work failed, and will run again")

    async def _upkeep(self) -> None:
        await self.marks.renew_due()
        # A process that adds nothing still flushes what a dead one left.
        counters = self._shared.counters
        for name in [] if self._closing else counters.keys() - self._sums.keys():
            self.sums(counters[name])
        await self.router.check_health()
        await self.guards.catch_up()
        await self.invalidator.catch_up()
        self.invalidator.forget_old()
        self.local.drop_expired()
        if self._settings.tracking and self._settings.bus:
            self.tracker.start_due(self.stop)
