"""Tags beside cashews, the Django backend beside Django's own and django-redis, and counters.

Needs the `bench` extra. Run: python -m benchmarks.applications
"""

import asyncio
import itertools
import logging
import statistics
import time

import cashews
import redis
from django.conf import settings
from django.core.cache import caches

from benchmarks.client import ROW
from cachectl.client import AsyncCache, Cache
from cachectl.sandbox import Sandbox

ROUNDS, CALLS, TAGGED = 21, 300, 10_000
BACKENDS = {
    "Django's own": "django.core.cache.backends.redis.RedisCache",
    "django-redis": "django_redis.cache.RedisCache",
    "cachectl": "cachectl.django.CacheBackend",
}


def compare(title, timers, rounds=ROUNDS):
    """Rounds are interleaved. Each timer gives seconds, and is compared with the first."""
    times = list(zip(*([timer() for timer in timers.values()] for _ in range(rounds)), strict=True))
    cells = (
        f"{name} {statistics.median(own) * 1e6:,.0f} µs "
        f"({statistics.median(a / b for a, b in zip(own, times[0], strict=True)):.3g}×)"
        for name, own in zip(timers, times, strict=True)
    )
    print(f"{title:28}{'   '.join(cells)}")


def each_call(call):
    def timer():
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - began) / CALLS

    return timer


def backends(url):
    settings.configure(
        CACHES={n: {"BACKEND": b, "LOCATION": url, "KEY_PREFIX": b} for n, b in BACKENDS.items()}
    )
    many, fresh = {f"row:{n}": ROW for n in range(20)}, itertools.count()
    work = {
        "set": lambda cache: cache.set("row", ROW),
        "get": lambda cache: cache.get("row"),
        "set_many of 20": lambda cache: cache.set_many(many),
        "get_many of 20": lambda cache: cache.get_many(many),
        "add": lambda cache: cache.add("number", 0),
        "incr": lambda cache: cache.incr("number"),
        "delete": lambda cache: cache.delete("absent"),
        "get_or_set, a hit": lambda cache: cache.get_or_set("row", lambda: ROW),
        "get_or_set, a miss": lambda cache: cache.get_or_set(f"new:{next(fresh)}", lambda: ROW),
    }
    for title, call in work.items():
        compare(title, {n: each_call(lambda c=caches[n], f=call: f(c)) for n in BACKENDS})


def tags(url):
    run, theirs, ours = (
        asyncio.new_event_loop().run_until_complete,
        cashews.Cache(),
        AsyncCache(url, local_ttl=0),
    )
    theirs.setup(url)

    async def row(id: int):
        return ROW

    readers = {
        "cashews": theirs(ttl=3600, key="theirs:{id}", tags=["rows"])(row),
        "cachectl": ours.cached("ours:{id}", ttl=3600, tags=["rows"])(row),
    }
    evictions = {"cashews": theirs.delete_tags, "cachectl": ours.invalidate_tags}

    async def read(name, ids):
        began = time.perf_counter()
        for id in ids:
            await readers[name](id)
        return (time.perf_counter() - began) / len(ids)

    async def evict(name):
        await read(name, range(TAGGED))
        began = time.perf_counter()
        await evictions[name]("rows")
        return time.perf_counter() - began

    fresh = itertools.count(TAGGED)
    compare("tagged hit", {n: lambda n=n: run(read(n, [1] * CALLS)) for n in readers})
    compare(
        "tagged miss",
        {n: lambda n=n: run(read(n, [*itertools.islice(fresh, CALLS)])) for n in readers},
    )
    compare(f"evicting {TAGGED:,} by tag", {n: lambda n=n: run(evict(n)) for n in readers}, 3)
    run(ours.close())


def counters(url):
    flushed, keys, client = [], [f"product:{n}" for n in range(1000)], redis.Redis.from_url(url)
    with Cache(url) as cache:
        views = cache.counter(
            "views", lambda _, totals: flushed.extend(totals.values()), every=1, buffered=True
        )
        began = time.perf_counter()
        for key in keys * 2000:
            views.add(key)
        rate = 2_000_000 / (time.perf_counter() - began)
        direct = cache.counter("likes", lambda *_: None, every=1)
        unbuffered = 1 / each_call(lambda: direct.add("product:7"))()
    assert sum(flushed) == 2_000_000
    peer = 1 / each_call(lambda: client.hincrby("views", "product:7"))()
    print(f"counter adds: {unbuffered:,.0f}/s, {unbuffered / peer:.2f}× HINCRBY")
    print(f"buffered adds (target 200,000/s): {rate:,.0f}/s, {rate / peer:.0f}× HINCRBY")


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    with Sandbox() as sandbox:
        for benchmark in (tags, backends, counters):
            benchmark(sandbox.redis().url)
