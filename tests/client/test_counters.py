"""Write-behind."""

import asyncio
import collections
import os
import subprocess
import sys
import threading

import fakeredis
import pytest

from cachectl.client import AsyncCache, CacheUsageError, LoadTimeout, RedisUnavailable
from cachectl.client.counters import sums
from cachectl.sandbox.processes import wait_until
from tests.client.support import CALM, Origin, calls, start

NEVER = 3600


class Database:
    """It ignores a repeated batch, as the documented SQL does."""

    def __init__(self):
        self.totals, self.batches, self.calls = collections.Counter(), set(), []
        self.gate = Origin()
        self._alone = threading.Lock()

    def __call__(self, batch, totals):
        assert self._alone.acquire(blocking=False)
        try:
            self.calls.append((batch, totals))
            self.gate()
            if batch not in self.batches:
                self.batches.add(batch)
                self.totals.update(totals)
        finally:
            self._alone.release()


def test_every_add_of_every_process_arrives_once(anywhere):
    db, caches = Database(), [anywhere() for _ in range(3)]
    counters = [cache.counter("views", db, every=0.05) for cache in caches]
    for counter in counters:
        for number in range(700):
            counter.add(f"é:{number}", 2)
        counter.add("é:0", -1)
    wait_until(lambda: db.totals.total() == 3 * 1399, "the flushes")
    assert (db.totals["é:0"], db.totals["é:699"]) == (3, 6)


def test_a_buffered_counter_asks_redis_nothing_until_its_tick(open_sync, admin):
    db, cache = Database(), open_sync()
    views = cache.counter("views", db, every=NEVER, buffered=True)
    for _ in range(2000):
        views.add("a")
    assert calls(admin, "hincrby") < 500
    views.flush()
    assert db.totals == {"a": 2000}


def test_a_failed_batch_comes_again_as_it_was(anywhere):
    db = Database()
    views = anywhere().counter("views", db, every=NEVER)
    views.add("a")
    db.gate.value = OSError()
    with pytest.raises(OSError):  # noqa: PT011
        views.flush()
    views.add("a", 10)
    db.gate.value = None
    views.flush()
    (first, _), (again, _), (last, _) = db.calls
    assert ([totals["a"] for _, totals in db.calls], first == again != last) == ([1, 1, 10], True)


def test_a_slow_flush_keeps_its_turn(open_cache):
    db = Database()
    db.gate.hold()
    slow = open_cache(lease=0.5).counter("views", db, every=NEVER)
    slow.add("a")
    flushing = start(slow.flush)
    db.gate.await_load()
    other = open_cache().counter("views", db, every=0.01)
    other.add("a")
    assert not threading.Event().wait(1.5)
    assert len(db.calls) == 1
    db.gate.release()
    flushing.result()
    wait_until(lambda: db.totals["a"] == 2, "the other's flush")


KILLED = """
import os, sys
from cachectl.client import Cache
def flush(batch, totals):
    print(batch, flush=True)
    os.kill(os.getpid(), 9)
views = Cache(sys.argv[1], lease=0.3, redis_timeout=20).counter("views", flush)
views.add("a", 5)
views.flush()
"""


def test_a_killed_flushers_batch_is_taken_over(url, open_sync, admin):
    batch = subprocess.run([sys.executable, "-c", KILLED, url], capture_output=True).stdout
    db = Database()
    open_sync().counter("views", db, every=0.05)
    wait_until(lambda: db.calls, "the takeover")
    assert db.calls == [(batch.decode().strip(), {"a": 5})]


def test_an_outage_and_a_lost_reply_lose_and_double_nothing(open_sync, proxy):
    db = Database()
    views = open_sync(proxy.url, breaker_failures=0).counter("views", db, every=NEVER)
    views.add("a")
    views.flush()
    proxy.kill()
    views.add("a")
    with pytest.raises(RedisUnavailable):
        views.flush()
    proxy.restore()
    sums = views._sums()
    unconfirmed = sums._unconfirmed
    views.flush()
    sums._unconfirmed = unconfirmed  # as if Redis had taken it, and the reply were lost
    views.flush()
    assert db.totals == {"a": 2}


def test_a_flush_waits_for_another_process_and_then_gives_up(open_sync):
    slow, quick = Database(), Database()
    slow.gate = Origin(held=True)
    first = open_sync().counter("views", slow, every=NEVER)
    second = open_sync(load_timeout=0.2).counter("views", quick, every=NEVER)
    first.add("a")
    flushing = start(first.flush)
    slow.gate.await_load()
    second.add("a", 10)
    with pytest.raises(LoadTimeout, match="another flush"):
        second.flush()
    slow.gate.release()
    flushing.result()
    first.flush()
    assert (slow.totals, quick.totals) == ({"a": 11}, {})


def test_adds_that_wait_for_redis_are_bounded(open_sync, proxy, monkeypatch):
    monkeypatch.setattr(sums, "_MOST_KEYS", 3)
    db = Database()
    views = open_sync(proxy.url, breaker_failures=0).counter("views", db, every=NEVER)
    proxy.kill()
    for key in "abcd":  # the first is on its way, and the others wait
        views.add(key)
    with pytest.raises(RedisUnavailable, match="already waiting"):
        views.add("e")
    views.add("d")
    proxy.restore()
    views.flush()
    assert db.totals == {"a": 1, "b": 1, "c": 1, "d": 2}


def test_closing_flushes_and_leaves_nothing(open_cache, admin):
    cache, db = open_cache(), Database()
    cache.counter("views", db, every=NEVER).add("a")
    cache.close()
    assert (db.totals, admin.keys()) == ({"a": 1}, [])


def test_a_forked_child_does_not_repeat_its_parents_adds(open_sync, proxy, tmp_path):
    def flush(_, totals):
        with (tmp_path / "counts").open("a") as file:
            file.write("x" * totals["a"])

    cache = open_sync()
    views = cache.counter("views", flush, every=NEVER)
    views.add("a", 10)
    if not (child := os.fork()):
        views.add("a")
        cache.close()
        os._exit(0)
    os.waitpid(child, 0)
    cache.close()
    assert len((tmp_path / "counts").read_text()) == 11


def test_audit_knows_the_counts_as_state(sandbox, open_sync, cachectl):
    server = sandbox.redis("maxmemory 99mb", "maxmemory-policy allkeys-lru")
    open_sync(server.url).counter("views", Database(), every=NEVER).add("a")
    wait_until(lambda: server.client().exists("cachectl:counter:{views}:totals"), "a push")
    report = cachectl("audit", "-u", server.url, "--format", "json").json
    assert {f["kind"] for f in report["keyspace"]["families"] if "counter" in f["pattern"]} == {
        "state"
    }
    assert [(f["rule"], f["severity"]) for f in report["findings"]] == [
        ("evictable-state", "critical")
    ]


@pytest.mark.parametrize(
    "arguments", [(7,), ("",), ("a\0",), ("\ud800",), ("a", 1.5), ("a", 2**63)]
)
def test_a_bad_add_is_refused(open_sync, arguments):
    with pytest.raises(CacheUsageError):
        open_sync().counter("views", Database()).add(*arguments)


def test_adds_and_reads_that_overlap_a_close_are_not_lost(open_sync):
    cache, db, stop = open_sync(), Database(), threading.Event()
    views = cache.counter("views", db, every=NEVER)

    def steadily():
        added = 0
        while not stop.is_set():
            views.add("a")
            added += cache.get_or_load("one", lambda: 1, 900)
        return added

    adding = start(steadily)
    for _ in range(5):
        cache.close()
    stop.set()
    added = adding.result()
    views.flush()
    assert db.totals["a"] == added > 0


def test_an_override_takes_no_real_sums(open_sync, admin):
    cache, db = open_sync(), Database()
    cache.counter("views", db, every=0.01)
    with cache.override(fakeredis.FakeRedis()):
        open_sync().counter("views", Database(), every=NEVER).add("real")
        wait_until(lambda: admin.exists("cachectl:counter:{views}:totals"), "a push")
        assert not threading.Event().wait(0.4)
        assert not db.calls
    wait_until(lambda: db.totals == {"real": 1}, "the flush")


def test_a_thread_can_add_to_an_async_counter(url):
    cache, db = AsyncCache(url, **CALM), Database()
    views = cache.counter("views", db, every=NEVER)

    async def main():
        async with cache:
            await asyncio.to_thread(views.add, "a")

    asyncio.run(main())
    assert db.totals == {"a": 1}
    with pytest.raises(CacheUsageError, match="no running event loop"):
        views.add("a")
