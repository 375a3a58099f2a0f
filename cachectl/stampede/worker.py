"""A process that sends its share of the requests through the real client library."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import socket
import sys
import threading
import time
from array import array
from functools import partial
from typing import Any

from hdrh.histogram import HdrHistogram

from cachectl.client import AsyncCache, BloomGuard, Cache, JsonCodec
from cachectl.errors import CachectlError, RedisUnavailable, SetupError, UsageError
from cachectl.stampede.app import import_app
from cachectl.stampede.callers import Caller
from cachectl.stampede.messages import (
    HISTOGRAM,
    WARM_CONNECTIONS,
    Channel,
    CheckSetup,
    Failure,
    Go,
    Job,
    OriginAnswer,
    OriginCall,
    Report,
    Warm,
)

_MOST_IN_FLIGHT = 20_000  # further requests are never begun, and count as unfinished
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
        own, rng = job.strategy.settings | {"publish_interval": 0}, random.Random(job.seed)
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
        self._latency, self._lateness = HdrHistogram(*HISTOGRAM), HdrHistogram(*HISTOGRAM)
        self._report = Report()

    async def connect(self) -> None:
        """Open the pool and start the threads now, so that the run does not measure that."""

        async def slow() -> int:
            await asyncio.sleep(0.01)
            return 0

        key = f"{self._job.prefix}ready"
        count = max(WARM_CONNECTIONS, self._job.threads * isinstance(self._caller.cache, Cache))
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

    async def _request(self, id_: int, planned_at: float) -> None:
        job, report, began_at = self._job, self._report, time.monotonic()
        self._lateness.record_value(_microseconds(began_at - planned_at))
        report.last_start_at = began_at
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
        # From the planned start: a request that could not even begin on time was kept waiting.
        self._latency.record_value(_microseconds(time.monotonic() - planned_at))
        report.finished += 1

    async def go(self, order: Go) -> Report:
        running: set[asyncio.Task[None]] = set()
        schedule = self._job.schedule
        for number, (start_s, id_) in enumerate(zip(schedule.starts_s, schedule.ids, strict=True)):
            planned_at, now = order.start_at + start_s, time.monotonic()
            if now > order.give_up_at:
                break
            if planned_at > now or number % 64 == 63:
                await asyncio.sleep(max(planned_at - now, 0))
            if len(running) < _MOST_IN_FLIGHT:
                running.add(task := asyncio.create_task(self._request(id_, planned_at)))
                task.add_done_callback(running.discard)
        if running:
            await asyncio.wait(running, timeout=max(order.give_up_at - time.monotonic(), 0))
        for task in list(running):
            task.cancel()
        report, stats = self._report, self._caller.cache.stats()
        report.latency, report.lateness = self._latency.encode(), self._lateness.encode()
        report.misses = stats.families[_FAMILY].misses if _FAMILY in stats.families else 0
        report.redis_errors = stats.total.redis_errors
        return report

    async def close(self) -> None:
        for caller in filter(None, (self._caller, self._writer)):
            await caller.close()


def _microseconds(seconds: float) -> int:
    return min(max(round(seconds * 1e6), 1), HISTOGRAM[1])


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


async def _serve(sock: socket.socket, app_spec: str) -> None:
    channel = Channel(*await asyncio.open_connection(sock=sock))
    origin, orders = _Origin(channel), asyncio.Queue[Any]()

    async def listen() -> None:
        while True:
            message = await channel.receive()
            origin.deliver(message) if isinstance(message, OriginAnswer) else orders.put_nowait(
                message
            )

    listening = asyncio.create_task(listen())
    try:
        await _obey(orders, channel, origin, import_app(app_spec) if app_spec else None)
    except Exception as error:
        text = (
            str(error) if isinstance(error, CachectlError) else f"{type(error).__name__}: {error}"
        )
        channel.send(Failure(text, users_fault=isinstance(error, UsageError)))
    await listening


def _die_with_the_coordinator(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_die_with_the_coordinator, args=[os.dup(0)], daemon=True).start()
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2]))
