"""Several applications on one Redis."""

import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry

from cachectl.client import Cache, CacheUsageError
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import Shop
from tests.client.support import CALM, Origin, never, start
from tests.client.test_counters import NEVER, Database
from tests.follow.support import Stepped, install


def test_keys_and_tags_are_apart(anywhere):
    caches = {prefix: anywhere(prefix=prefix, local_ttl=0) for prefix in ("", "staging:", "{a}:")}

    def read(value):
        found = {}
        for prefix, cache in caches.items():
            one = cache.get_or_load("k", lambda p=prefix: p + value, 900, tags=["t"])
            many = cache.get_or_load_many(["m"], lambda keys: dict.fromkeys(keys, value), 900)
            found[prefix] = one, many["m"]
        return found

    assert read("1") == read("2") == {prefix: (f"{prefix}1", "1") for prefix in caches}
    caches["staging:"].invalidate_tags("t")
    caches["{a}:"].invalidate("m")
    with caches[""].writing("m", 900) as entry:
        entry.value = "written"
    assert read("3") == {
        "": ("1", "written"),
        "staging:": ("staging:3", "1"),
        "{a}:": ("{a}:1", "3"),
    }


def test_counters_and_reports_are_apart(anywhere):
    staging, production = (anywhere(prefix=p, publish_interval=0.05) for p in ("staging:", "{p}:"))
    databases = Database(), Database()
    counters = [
        c.counter("views", db, NEVER)
        for c, db in zip((staging, production), databases, strict=True)
    ]
    for amount, counter in enumerate(counters, 1):
        counter.add("a", amount)
    for counter in counters:
        counter.flush()
    assert [db.totals for db in databases] == [{"a": 1}, {"a": 2}]

    twin = anywhere(prefix="staging:", publish_interval=0.05)
    for number, cache in enumerate([production, production, production, staging, twin]):
        cache.get_or_load(f"k:{number}", int, 900)

    def scrape():
        registry = CollectorRegistry()
        registry.register(getattr(staging, "inner", staging).collector(all_processes=True))
        samples = {s.name: s.value for metric in registry.collect() for s in metric.samples}
        return samples["cachectl_client_misses_total"], samples["cachectl_client_processes"]

    wait_until(lambda: scrape() == (2, 2), "staging's two reports")


def test_copies_hear_only_of_their_own_keys(open_cache, admin):
    staging, production = (open_cache(prefix=p, local_ttl=900) for p in ("staging:", "live:"))
    for cache in (staging, production):
        for key in "abc":
            cache.get_or_load(key, Origin(), 900)
        wait_until(lambda c=cache: c.stats().tracking, "tracking")
    assert admin.exists("staging:a", "live:a", "a") == 2
    open_cache(prefix="staging:").invalidate("a")
    admin.delete("staging:b")
    wait_until(lambda: staging.stats().local_entries == 1, "both notices")
    assert production.stats().local_entries == 3


def test_a_waiter_in_another_process_gets_the_value(open_cache):
    first, second, origin = open_cache(prefix="p:"), open_cache(prefix="p:"), Origin(held=True)
    loading = start(first.get_or_load, "k", origin, 900)
    origin.await_load()
    waiting = start(second.get_or_load, "k", never, 900)
    origin.release()
    assert loading.result() == waiting.result()


def test_an_override_can_change_it(open_sync, url, admin):
    cache, origin = open_sync(prefix="live:"), Origin()
    get = cache.cached("row:{id}", ttl=900, tags=["rows"])(lambda id: origin())
    get(1)
    with cache.override(url, prefix="test:"):
        origin.value = "new"
        assert (get(1), get.key(1), cache.invalidate_tags("rows")) == ("new", "row:1", True)
    assert (get(1), admin.exists("live:row:1", "test:row:1")) == ("old", 2)


@pytest.mark.parametrize("prefix", [None, b"a:", "a*", "a b", "}", "cachectl:", "a" * 101])
def test_a_bad_one_is_refused(prefix):
    with pytest.raises(CacheUsageError, match="prefix takes"):
        Cache("redis://127.0.0.1:1", prefix=prefix)


def test_the_follower_evicts_under_it(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as shop:
        install(shop, "--evict", "staging:user:{id}", "--evict-tag", "staging:plans")
        caches = [shop.enter_context(Cache(shop.url, prefix=p, **CALM)) for p in ("staging:", "")]

        def read(value):
            calls = [(key, tags) for key, tags in (("user:1", []), ("plans", ["plans"]))]
            return [c.get_or_load(k, Origin(value), 900, tags=t) for c in caches for k, t in calls]

        read("old")
        shop.sql("UPDATE users SET plan = 'paid' WHERE id = 1")
        Stepped(shop).settle()
        wait_until(lambda: read("new") == ["new", "new", "old", "old"], "the evictions")


PROGRAM = """
import dataclasses, pathlib
from cachectl.client import Cache, PickleCodec
cache = Cache({url!r}, prefix="staging:", compress_over=10, codec={codec}, redis_timeout=20)

@dataclasses.dataclass
class Price:
    cents: int
    text: str = "x" * 500
    sizes: frozenset[str] = frozenset("abcdef")

@cache.cached("price:{{id}}", ttl=900, tags=["prices"])
def price(id: int) -> Price:
    return Price(int(pathlib.Path("price").read_text()) if id == 7 else 1)
"""


@pytest.mark.parametrize("codec", ["None", "PickleCodec('secret')"])
def test_stale_checks_a_functions_entries(url, admin, cachectl, codec):
    module = f"prefixed_{len(codec)}"
    Path(f"{module}.py").write_text(PROGRAM.format(url=url, codec=codec))
    Path("price").write_text("10")
    filling = f"import {module}; [*map({module}.price, range(10))]"
    subprocess.run([sys.executable, "-c", filling], check=True)
    admin.set("price:7", "another application's")
    Path("price").write_text("20")
    report = cachectl("stale", "-u", url, "--app", f"{module}:price", "-y", "--format", "json").json
    (check,) = report["checks"]
    assert (check["sampled"], check["stale"], check["unknown"]) == (10, 1, 0)


def test_checklist_judges_one_application(server, cachectl):
    def gate(*options):
        only = ("--gate", "graceful-failure", "--format", "json")
        return cachectl("checklist", "-u", server.url, *only, *options).json["gates"][0]["status"]

    program = f"from cachectl.client import Cache\ncache = Cache({server.url!r}, prefix='live:')"
    Path("live_shop.py").write_text(program)
    with (
        Cache(server.url, prefix="staging:", publish_interval=0.05, **CALM) as staging,
        Cache(server.url, prefix="live:", publish_interval=0.05, **CALM) as live,
    ):
        staging.get_or_load("k", object, 900)
        live.get_or_load("k", int, 900)
        wait_until(lambda: gate("--prefix", "staging:") == "fail", "staging's report")
        wait_until(lambda: gate("--prefix", "live:") == "pass", "the other report")
        assert (gate(), gate("--app", "live_shop:cache")) == ("fail", "pass")
        assert server.client().keys("live:*") == [b"live:k"]
