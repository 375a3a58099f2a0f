"""A process that sends its share of the requests through the real client library."""

import asyncio
import contextlib
import gc
import itertools
import random
import sys
import time
from array import array
from functools import partial
from typing import Any

from cachectl.client import AsyncCache, BloomGuard, Cache, JsonCodec
from cachectl.errors import RedisUnavailable, SetupError
from cachectl.stampede.app import import_app
from cachectl.stampede.callers import Caller
from cachectl.stampede.messages import (
    WARM_CONNECTIONS,
    Channel,
    CheckSetup,
    Go,
    Job,
    OriginAnswer,
    OriginCall,
    Report,
    Warm,
)
from cachectl.stampede.pacing import Pacer
from cachectl.stampede.worker_process import work

_FAMILY = "stampede-test"
_SETTING_UP = {"family": "setting-up", "timeout": 90}


class OriginTimeout(Exception):
    pass


class _Origin:
    """The origin lives in the coordinator, so that all processes share its pool."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._numbers = itertools.count()
        self.waiting: dict[int, asyncio.Future[OriginAnswer]] = {}

    async def ask(self, id_: int) -> OriginAnswer:
        number = next(self._numbers)
        self.waiting[number] = asyncio.get_running_loop().create_future()
        self._channel.send(OriginCall(number, id_))
        try:
            return await self.waiting[number]
        finally:
            del self.waiting[number]

    def deliver(self, answer: OriginAnswer) -> None:
        if (answered := self.waiting.get(answer.number)) and not answered.done():
            answered.set_result(answer)


class _Run:
    def __init__(self, job: Job, app: Cache | AsyncCache | None, origin: _Origin) -> None:
        self._job, self._origin = job, origin
        # It must not show up among the application's processes, and its values are plain numbers.
        # Its keys are already apart from the application's, and are removed by their own names.
        own = job.strategy.settings | {"publish_interval": 0, "prefix": ""}
        rng = random.Random(job.seed)
        cache = (
            app.clone(job.address, codec=JsonCodec(), rng=rng, **own)
            if app
            else AsyncCache(job.address, rng=rng, **own)
        )
        self._caller = Caller(cache, job.threads)
        # Another instance, since the writer is usually another process.
        self._writer = Caller(cache.clone(), job.threads) if job.racing else None
        self._guard = job.bloom and BloomGuard(
            job.bloom[0], prefix=job.bloom[1], adds_every_id=True
        )
        self._load = self._caller.loader(self._load_row)
        self._report = Report()

    async def connect(self) -> None:
        """Open the pool and start the threads now, so that the run does not measure that."""

        async def slow() -> int:
            await asyncio.sleep(0.01)
            return 0

        key = f"{self._job.prefix}ready"
        threads = self._job.threads if isinstance(self._caller.cache, Cache) else 0
        count = max(WARM_CONNECTIONS, threads)
        loader = self._caller.loader(slow)
        calls = (
            self._caller.call(
                "get_or_load", f"{key}{n % WARM_CONNECTIONS}", loader, 0.05, **_SETTING_UP
            )
            for n in range(count)
        )
        await asyncio.gather(*calls)

    async def warm(self, order: Warm) -> None:
        async def load_all(keys: list[str]) -> dict[str, int]:
            await asyncio.sleep(order.load_s)  # XFetch goes by how long the last load took
            return dict.fromkeys(keys, 0)

        keys = [f"{self._job.prefix}{id_}" for id_ in order.ids]
        loader = self._caller.loader(load_all)
        await self._caller.call("get_or_load_many", keys, loader, self._job.ttl_s, **_SETTING_UP)

    async def _load_row(self, id_: int) -> int | None:
        answer = await self._origin.ask(id_)
        if answer.timed_out:
            raise OriginTimeout
        if answer.overtaken and self._writer:
            await self._writer.call("invalidate", f"{self._job.prefix}{id_}")
            self._report.evicted_at[id_] = time.monotonic()
        return answer.version

    async def _request(self, id_: int) -> None:
        job, report, began_at = self._job, self._report, time.monotonic()
        try:
            version = await self._caller.call(
                "get_or_load",
                f"{job.prefix}{id_}",
                partial(self._load, id_),
                job.ttl_s,
                type=int | None,
                family=_FAMILY,
                guard=self._guard.id(id_) if self._guard else None,
            )
        except Exception as error:
            report.errors[type(error).__name__] += 1
        else:
            if job.racing and version == 0:
                report.old_reads_at.setdefault(id_, array("d")).append(began_at)

    async def go(self, order: Go) -> Report:
        await Pacer(self._report, self._request).run(self._job.schedule, order)
        report, stats = self._report, self._caller.cache.stats()
        report.misses = stats.families[_FAMILY].misses if _FAMILY in stats.families else 0
        report.redis_errors = stats.total.redis_errors
        return report

    async def close(self) -> None:
        for caller in filter(None, (self._caller, self._writer)):
            await caller.close()


async def _setup_fault(app: Cache | AsyncCache) -> str | None:
    # In CI the application's own server may well be out of reach.
    with contextlib.suppress(RedisUnavailable):
        try:
            await Caller(app, 1).call("check")
        except SetupError as error:
            return str(error)
    return None


async def _obey(
    orders: asyncio.Queue[Any], channel: Channel, origin: _Origin, app: Cache | AsyncCache | None
) -> None:
    """Answers every order, so that the coordinator can keep the workers in step."""
    channel.send(app.settings if app else None)
    while True:
        if isinstance(job := await orders.get(), CheckSetup):
            channel.send(await _setup_fault(app) if app else None)
            continue
        run = _Run(job, app, origin)
        await run.connect()
        gc.freeze()  # a full collection would stall the schedule
        channel.send(None)
        while (order := await orders.get()) is not None:
            channel.send(await (run.warm(order) if isinstance(order, Warm) else run.go(order)))
        await run.close()
        channel.send(None)


async def _serve(channel: Channel) -> None:
    origin, orders = _Origin(channel), asyncio.Queue[Any]()

    async def listen() -> None:
        while True:
            message = await channel.receive()
            origin.deliver(message) if isinstance(message, OriginAnswer) else orders.put_nowait(
                message
            )

    listening = asyncio.create_task(listen())
    try:
        await _obey(orders, channel, origin, import_app(sys.argv[2]) if sys.argv[2] else None)
    finally:
        listening.cancel()


def main() -> None:
    work(_serve)
