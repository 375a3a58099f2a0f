"""What an application needs around the cache: tests, lifespans, workers, and a tier under scans."""

import asyncio
import random
import statistics
import threading

import fakeredis
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from cachectl.client import AsyncCache, Cache, Settings
from cachectl.client.storage.replacement import Arc
from cachectl.sandbox.processes import wait_until
from tests.client.support import CALM, never


def test_override_moves_a_caches_functions_and_moves_them_back(open_sync, admin):
    cache, rows, flushed = open_sync(), {1: "real"}, []
    get = cache.cached("row:{id}", ttl=900)(lambda id: rows[id])
    views = cache.counter("views", lambda _, totals: flushed.append(totals), every=900)
    get(1)
    threads = threading.active_count()
    with cache.override(fakeredis.FakeRedis(), jitter=0):
        rows[1] = "fake"
        views.add("a")
        assert (get(1), get.invalidate(1), cache.settings.jitter) == ("fake", True, 0)
    assert (get(1), cache.settings.jitter, flushed) == ("real", 0.15, [{"a": 1}])
    wait_until(lambda: threading.active_count() <= threads + 1, "its threads to end")


def test_an_async_override_works_inside_and_around_a_loop(url, admin):
    cache = AsyncCache(url, **CALM)

    async def read(value):
        return await cache.get_or_load("k", lambda: value, 900)

    async def inside():
        async with cache.override(fakeredis.FakeAsyncRedis()):
            assert await read("inside") == "inside"
        return await read("real")

    with cache.override(fakeredis.FakeAsyncRedis()):
        assert asyncio.run(read("around")) == asyncio.run(read("again")) == "around"
    assert not admin.exists("k")
    assert asyncio.run(inside()) == "real"


def test_a_closed_cache_opens_again(url):
    later, cache = AsyncCache(url, **CALM), Cache(url, **CALM)

    async def lifespan():
        for _ in range(2):
            assert await later.get_or_load("k", lambda: 1, 900) == 1
            await later.close()

    for _ in range(2):
        asyncio.run(lifespan())
        with cache:
            assert cache.get_or_load("k", never, 900) == 1
    assert (later.stats().total.hits, cache.stats().total.hits) == (3, 2)


def test_one_scrape_has_the_totals_and_they_never_fall(anywhere):
    workers = [anywhere(publish_interval=0.05) for _ in range(3)]
    for number, worker in enumerate(workers):
        worker.get_or_load(f"user:{number}", lambda: 1, 900)

    def scrape(worker):
        registry = CollectorRegistry()
        registry.register(getattr(worker, "inner", worker).collector(all_processes=True))
        samples = {s.name: s.value for metric in registry.collect() for s in metric.samples}
        return samples["cachectl_client_misses_total"], samples["cachectl_client_processes"]

    wait_until(lambda: scrape(workers[0]) == (3, 3), "the reports")
    workers[0].close()
    assert scrape(workers[1]) == (3, 2)


def test_without_redis_a_scrape_shows_no_false_reset(open_sync, proxy):
    proxy.kill()
    (metric,) = open_sync(proxy.url).collector(all_processes=True).collect()
    assert (metric.name, metric.samples[0].value) == ("cachectl_client_processes", 0)


def test_a_scan_leaves_the_hot_copies(open_sync):
    cache = open_sync(local_ttl=900, local_max_bytes=30_000, tracking=False)
    hot = [f"hot:{n}" for n in range(20)]
    for key in [*hot, *hot, *(f"scan:{n}" for n in range(300))]:
        cache.get_or_load(key, lambda: 1, 900)
    for key in hot:
        cache.get_or_load(key, never, 900)
    stats = cache.stats()
    assert (stats.total.local_hits, stats.local_bytes <= 30_000) == (40, True)


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 100)), max_size=200))
def test_the_tier_stays_within_its_bytes(steps):
    arc, held = Arc(100), {}
    for key, size in steps:
        if not size:
            held.pop(key, None)
            arc.remove(key)
        elif key in held:
            arc.hits.append(key)
        else:
            for gone in arc.admit(key, size):
                del held[gone]
            held[key] = size
        assert arc.bytes == sum(held.values()) <= 100


def test_gaussian_jitter_is_a_bounded_bell():
    settings, rng = Settings(jitter_mode="gaussian"), random.Random(1)
    ttls = [settings.jittered(1000, draw) for draw in (0, 1, *(rng.random() for _ in range(9999)))]
    assert (min(ttls), max(ttls)) == pytest.approx((1000, 1150))
    assert (statistics.mean(ttls), statistics.stdev(ttls)) == pytest.approx((1075, 24.7), abs=1)
