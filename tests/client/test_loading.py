"""Singleflight, leases, deadlines, failing loaders and refresh-ahead."""

import functools
import math
import random
import threading
import time

import pytest

from cachectl.client import CacheUsageError, LoadTimeout, RecursiveLoad
from cachectl.client.runtime import run_blocking
from cachectl.protocol.entries import AWAITED, FAILED, FREE, LOADING, VALUE, Entry, pack
from cachectl.sandbox.processes import wait_until
from tests.client.support import PATIENCE_S, Origin, calls, lease_of, never, start, stored

EAGER = 1e7  # a β at which nearly every hit refreshes
BEHIND = {"background_refresh": True}


def plant(admin, key, load_s=100.0, ttl_ms=300_000, grace_s=0):
    admin.set(key, pack(Entry(VALUE, FREE, load_s, b"12345678", b'"old"', 0), grace_s), px=ttl_ms)


def expire(admin, key, seconds_ago):
    """Move a value with 600 s of grace to just past its expiry."""
    admin.pexpire(key, 600_000 - seconds_ago * 1000)


def test_a_loader_three_leases_long_loads_once(open_cache, admin):
    first, second, origin = open_cache(lease=0.6), open_cache(lease=0.6), Origin(held=True)
    reads = [start(first.get_or_load, "k", origin, 300)]
    origin.await_load()
    reads.append(start(second.get_or_load, "k", origin, 300))
    deadline_ms = int.from_bytes(admin.get("k")[22:30])
    wait_until(lambda: int.from_bytes(admin.get("k")[22:30]) > deadline_ms + 1800, "renewals")
    origin.release()
    assert [read.result() for read in reads] == ["old", "old"]
    assert origin.loads == 1


def test_a_hung_loader_loses_its_lease_and_its_followers(open_sync):
    cache, hung = open_sync(lease=0.2, load_timeout=0.3), Origin(held=True)
    stuck = start(cache.get_or_load, "k", hung, 300)
    hung.await_load()
    assert open_sync().get_or_load("k", lambda: "new", 300) == "new"
    assert cache.get_or_load("k", never, 300, timeout=PATIENCE_S) == "new"
    hung.release()
    assert stuck.result() == "old"
    assert cache.get_or_load("k", never, 300) == "new"


def test_each_caller_has_its_own_deadline(open_cache, admin):
    holder, cache, origin = open_cache(), open_cache(), Origin(held=True)
    loading = start(holder.get_or_load, "k", origin, 300)
    origin.await_load()
    hasty_leader = start(cache.get_or_load, "k", never, 300, timeout=0.2)
    wait_until(lambda: lease_of(admin, "k") == AWAITED, "a waiter")
    patient = start(cache.get_or_load, "k", never, 300)
    with pytest.raises(LoadTimeout, match=r"waited 0\.05 s"):
        cache.get_or_load("k", never, 300, timeout=0.05)
    assert isinstance(hasty_leader.exception(), LoadTimeout)
    origin.release()
    assert (loading.result(), patient.result()) == ("old", "old")
    assert cache.stats().total.timeouts == 2


def test_after_a_failure_each_waiter_loads_for_itself_one_at_a_time(open_cache, admin):
    first, second = open_cache(), open_cache()
    origin, alone = Origin(KeyError("secret row"), held=True), threading.Lock()

    def fail(caller):
        assert alone.acquire(blocking=False)
        time.sleep(0.02)
        alone.release()
        raise LookupError(caller)

    leader = start(first.get_or_load, "k", origin, 300)
    origin.await_load()
    waiters = [
        start(cache.get_or_load, "k", functools.partial(fail, caller), 300)
        for caller, cache in enumerate([first, second] * 3)
    ]
    wait_until(lambda: lease_of(admin, "k") == AWAITED, "a waiter")
    origin.release()
    assert leader.exception() is origin.value
    assert [repr(each.exception()) for each in waiters] == [f"LookupError({n})" for n in range(6)]
    assert not admin.exists("k")  # so a repeat has no pause to sit out


def test_a_failure_pause_holds_newcomers_back(open_cache, admin):
    first, second = open_cache(failure_pause=30), open_cache()
    with pytest.raises(KeyError):
        first.get_or_load("k", Origin(KeyError("secret row")), 300)
    assert b"secret" not in admin.get("k")
    with pytest.raises(LoadTimeout):
        second.get_or_load("k", never, 300, timeout=0.05)
    admin.pexpire("k", 50)
    assert second.get_or_load("k", lambda: "new", 300) == "new"


def test_no_load_waits_for_another_functions_slots(open_sync):
    cache, slow = open_sync(max_loads=2), Origin(held=True)
    report = cache.cached("report:{id}", ttl=300, name="report")(lambda id: slow())
    price = cache.cached("price:{id}", ttl=300, name="price", timeout=5)(lambda id: 10)
    reports = [start(report, id) for id in range(6)]
    wait_until(lambda: slow.loads == 2, "its slots to fill")
    assert (price(1), slow.loads) == (10, 2)
    slow.release()
    assert [each.result() for each in reports] == ["old"] * 6


def test_a_load_that_outlasts_its_timeout_is_still_stored(open_sync):
    cache = open_sync(lease=0.6, load_timeout=0.2)
    assert cache.get_or_load("k", lambda: time.sleep(1.5) or "slow", 300) == "slow"
    assert open_sync().get_or_load("k", never, 300) == "slow"


def test_a_loader_that_reads_its_own_key_fails_at_once(open_sync):
    cache = open_sync()
    with pytest.raises(RecursiveLoad):
        cache.get_or_load("k", lambda: cache.get_or_load("k", never, 300), 300)


def test_loaders_that_read_each_other_fail_at_the_deadline(open_sync):
    cache, both = open_sync(failure_pause=30), threading.Barrier(2)

    def read_other(key):
        both.wait(PATIENCE_S)
        return cache.get_or_load(key, never, 300, timeout=0.1)

    a = start(cache.get_or_load, "a", lambda: read_other("b"), 300)
    b = start(cache.get_or_load, "b", lambda: read_other("a"), 300)
    assert [type(read.exception()) for read in (a, b)] == [LoadTimeout, LoadTimeout]


def test_a_nested_load_needs_no_second_slot(open_sync):
    cache = open_sync(max_loads=1)
    assert cache.get_or_load("a", lambda: cache.get_or_load("b", lambda: 1, 300) + 1, 300) == 2


def test_overlapping_batches_load_each_key_once(open_cache, admin):
    first, second, origin = open_cache(), open_cache(), Origin(held=True)
    asked = []

    def load(keys):
        asked.append(keys)
        return dict.fromkeys(keys, origin())

    one = start(first.get_or_load_many, ["a", "b"], load, 300)
    origin.await_load()
    two = start(second.get_or_load_many, ["b", "c"], load, 300)
    wait_until(lambda: origin.loads == 2, "the second batch")
    origin.release()
    assert one.result() | two.result() == dict.fromkeys("abc", "old")
    assert asked == [["a", "b"], ["c"]]


def test_a_batch_of_hits_takes_one_round_trip(open_cache, admin):
    cache = open_cache(local_ttl=0, bus=False, publish_interval=0, health_check_interval=0)
    keys = [f"k:{n}" for n in range(50)]
    cache.get_or_load_many(keys, lambda missing: dict.fromkeys(missing, 1), 300)
    before = admin.info("stats")["total_reads_processed"]
    assert cache.get_or_load_many(keys, never, 300) == dict.fromkeys(keys, 1)
    assert admin.info("stats")["total_reads_processed"] - before == 2  # the other is INFO


@pytest.mark.parametrize("result", [{7: "by id"}, ["a list"]])
def test_a_misshapen_batch_is_refused(open_sync, admin, result):
    with pytest.raises(CacheUsageError, match="the batch loader returned"):
        open_sync(failure_pause=30).get_or_load_many(["user:7"], lambda keys: result, 300)
    assert lease_of(admin, "user:7") == FAILED


@pytest.mark.parametrize(
    ("switches", "loads"),
    [
        ({"singleflight": False, "lock": False}, 6),
        ({"singleflight": False, "lock": False, "refuse_stale_sets": False}, 6),
        ({"lock": False}, 2),
        ({"singleflight": False}, 1),
    ],
)
def test_each_stampede_defence_can_be_switched_off(open_sync, admin, switches, loads):
    caches, origin = [open_sync(**switches), open_sync(**switches)], Origin(held=True)
    reads = [start(cache.get_or_load, "k", origin, 300) for cache in caches * 3]
    wait_until(lambda: origin.loads == loads, "the loads")
    origin.release()
    assert [read.result() for read in reads] == ["old"] * 6
    assert origin.loads == loads
    assert stored(admin, "k").payload == b'"old"'


def test_stale_sets_land_when_their_refusal_is_off(open_sync):
    cache, origin = open_sync(refuse_stale_sets=False), Origin(held=True)
    slow = start(cache.get_or_load, "k", origin, 300)
    origin.await_load()
    cache.invalidate("k")
    origin.release()
    slow.result()
    assert cache.get_or_load("k", never, 300) == "old"


def test_not_found_entries_can_be_switched_off(open_sync, admin):
    cache, origin = open_sync(not_found_ttl=0), Origin(None)
    assert [cache.get_or_load("k", origin, 300) for _ in range(2)] == [None, None]
    assert (origin.loads, admin.exists("k")) == (2, 0)


@pytest.mark.parametrize(
    ("settings", "low", "high"),
    [({}, 1.0, 1.15), ({"jitter_mode": "centre"}, 0.925, 1.075), ({"jitter": 0}, 1.0, 1.0)],
)
def test_ttls_spread_over_the_jitter_window(open_sync, admin, settings, low, high):
    keys, ttl_s = [f"k:{n}" for n in range(300)], 100_000
    cache = open_sync(rng=random.Random(1), **settings)
    cache.get_or_load_many(keys, lambda missing: dict.fromkeys(missing, 1), ttl_s)
    shares = [admin.ttl(key) / ttl_s for key in keys]
    assert (min(shares), max(shares)) == pytest.approx((low, high), abs=0.004)


@pytest.mark.parametrize("local_ttl", [0, 60])
def test_a_refresh_runs_once_behind_the_readers(open_cache, admin, local_ttl):
    caches = [open_cache(beta=EAGER, local_ttl=local_ttl, **BEHIND) for _ in range(2)]
    origin = Origin("new", held=True)
    plant(admin, "k")
    assert [cache.get_or_load("k", origin, 300) for cache in caches * 10] == ["old"] * 20
    origin.await_load()
    assert (lease_of(admin, "k"), origin.loads) == (LOADING, 1)
    origin.release()
    wait_until(lambda: stored(admin, "k").payload == b'"new"', "the refresh")
    assert sum(cache.stats().total.misses for cache in caches) == 0


def test_a_copy_in_the_process_is_refreshed_too(open_sync, admin):
    class Scripted(random.Random):
        draw = 0.0

        def random(self):
            return self.draw

    rng = Scripted()
    cache = open_sync(local_ttl=600, rng=rng)
    plant(admin, "k")
    assert [cache.get_or_load("k", never, 300) for _ in range(2)] == ["old", "old"]
    rng.draw = 1 - math.exp(-3.1)  # β·δ·3.1 is just over the 300 s left
    assert cache.get_or_load("k", lambda: "new", 300) == "new"
    assert (cache.stats().total.local_hits, stored(admin, "k").payload) == (2, b'"new"')


def test_a_refresh_that_an_eviction_overtakes_is_refused(open_cache, admin):
    cache, other, origin = open_cache(beta=EAGER, **BEHIND), open_cache(beta=0), Origin(held=True)
    plant(admin, "k")
    cache.get_or_load("k", origin, 300)
    origin.await_load()
    origin.value = "new"
    other.invalidate("k")
    origin.release()
    wait_until(lambda: cache.stats().total.stale_sets_refused, "the refusal")
    assert other.get_or_load("k", origin, 300) == "new"
    wait_until(lambda: cache.get_or_load("k", origin, 300) == "new", "the bus")


def test_a_value_expires_on_time_under_a_refresh_and_readers_wait_for_it(open_sync, admin):
    cache, origin = open_sync(beta=EAGER, lease=60, **BEHIND), Origin("new", held=True)
    plant(admin, "k")
    admin.expire("k", 30)
    cache.get_or_load("k", origin, 300)
    origin.await_load()
    assert stored(admin, "k").fresh_s <= 30 < admin.ttl("k")
    admin.pexpire("k", 29_000)
    reader = start(open_sync().get_or_load, "k", never, 300)
    wait_until(lambda: lease_of(admin, "k") == AWAITED, "a waiter")
    origin.release()
    assert reader.result() == "new"


def test_a_failed_refresh_keeps_the_value(open_cache, admin, caplog):
    cache = open_cache(beta=EAGER, failure_pause=30)
    plant(admin, "user:7")
    assert cache.get_or_load("user:7", Origin(OSError("secret")), 300, family="user:*") == "old"
    wait_until(lambda: lease_of(admin, "user:7") == FAILED, "the failure")
    assert open_cache().get_or_load("user:7", never, 300) == "old"
    assert "refresh of user:* failed with OSError" in caplog.text
    assert "secret" not in caplog.text


def test_beta_zero_never_refreshes(open_sync, admin):
    cache = open_sync(beta=0, local_ttl=0, publish_interval=0)
    plant(admin, "k", load_s=4000)
    assert {cache.get_or_load("k", never, 300) for _ in range(50)} == {"old"}
    assert (calls(admin, "evalsha"), lease_of(admin, "k")) == (0, FREE)


def test_stale_values_are_served_only_on_failure_and_within_the_bound(open_cache, admin):
    cache, down = open_cache(stale_if_error=600, local_ttl=0, beta=0), Origin(OSError())
    for key in "abcde":
        cache.get_or_load(key, Origin(), 300)
        expire(admin, key, 100)
    assert cache.get_or_load("a", lambda: "new", 300) == "new"
    assert [cache.get_or_load("b", down, 300) for _ in range(2)] == ["old", "old"]
    assert cache.stats().total.stale_served == 2
    cache.invalidate("c")
    for reader, key in [(cache, "c"), (open_cache(), "d"), (open_cache(stale_if_error=50), "e")]:
        with pytest.raises(OSError):  # noqa: PT011
            reader.get_or_load(key, down, 300)


def test_a_stale_value_also_stands_in_for_a_loader_that_hangs(open_cache, admin):
    cache, hung = open_cache(stale_if_error=600, local_ttl=0, max_loads=1), Origin(held=True)
    for key in "ab":
        cache.get_or_load(key, Origin(), 300)
        expire(admin, key, 100)
    loading = start(cache.get_or_load, "a", hung, 300)
    hung.await_load()
    assert [cache.get_or_load(key, never, 300, timeout=0.05) for key in "abb"] == ["old"] * 3
    hung.release()
    loading.result()


def test_only_the_caller_that_is_picked_pays_for_a_refresh(open_cache, admin):
    cache, origin = open_cache(beta=EAGER), Origin("new", held=True)
    plant(admin, "k")
    picked = start(cache.get_or_load, "k", origin, 300)
    origin.await_load()
    assert {each.get_or_load("k", never, 300) for each in [cache, open_cache(beta=EAGER)]} == {
        "old"
    }
    origin.release()
    assert (picked.result(), origin.loads) == ("new", 1)


@pytest.mark.parametrize(
    ("of_cache", "of_function", "elsewhere"),
    [
        ({}, {}, False),
        ({}, BEHIND, True),
        (BEHIND, {}, True),
        (BEHIND, {"background_refresh": False}, False),
        (BEHIND, {"ignore": ["db"]}, False),
    ],
)
def test_a_refresh_has_its_callers_tenant_unless_it_asks_to_run_elsewhere(
    open_sync, admin, of_cache, of_function, elsewhere
):
    cache, current = open_sync(beta=EAGER, **of_cache), threading.local()
    template = "k:{id}" if "ignore" in of_function else "k:{id}:{db}"

    @cache.cached(template, ttl=300, **of_function)
    def invoices(db, id: int):
        return getattr(current, "tenant", "everyone")

    current.tenant, key = "acme", invoices.key(db=0, id=7)
    plant(admin, key)
    assert invoices(0, 7) == ("old" if elsewhere else "acme")
    wait_until(lambda: stored(admin, key).payload != b'"old"', "the refresh")
    assert stored(admin, key).payload == (b'"everyone"' if elsewhere else b'"acme"')


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_the_wall_clock_plays_no_part(open_sync, admin, monkeypatch, skew_s):
    origin, real = Origin(held=True), time.time
    loading = start(open_sync().get_or_load, "k", origin, 300)
    origin.await_load()
    monkeypatch.setattr(time, "time", lambda: real() + skew_s)
    monkeypatch.setattr(time, "time_ns", lambda: int((real() + skew_s) * 1e9))
    skewed = open_sync(local_ttl=0)
    waiting = start(skewed.get_or_load, "k", never, 300)
    wait_until(lambda: lease_of(admin, "k") == AWAITED, "a waiter")
    origin.release()
    assert loading.result() == waiting.result() == skewed.get_or_load("k", never, 300)
    assert 200 < admin.ttl("k") <= 345


def test_a_lease_is_renewed_while_the_pool_is_busy(open_sync, admin):
    cache, origin = open_sync(max_connections=1, lease=1.5), Origin(held=True)
    loading = start(cache.get_or_load, "k", origin, 300)
    origin.await_load()
    hog = start(run_blocking, cache._core.router.execute([(b"BLPOP", b"pool", 0)]))
    wait_until(lambda: admin.info("clients")["blocked_clients"], "the pool to be taken")
    deadline_ms = int.from_bytes(admin.get("k")[22:30])
    wait_until(lambda: int.from_bytes(admin.get("k")[22:30]) > deadline_ms, "a renewal")
    admin.rpush("pool", 1)
    origin.release()
    assert (loading.result(), hog.result()) == ("old", [[b"pool", b"1"]])


def test_a_large_batch_sends_the_script_once(open_cache, admin):
    cache, keys = open_cache(local_ttl=0, publish_interval=0), [f"k:{n}" for n in range(1000)]
    admin.script_flush()
    found = cache.get_or_load_many(keys, lambda missing: dict.fromkeys(missing, "x" * 200), 300)
    assert cache.get_or_load_many(keys, never, 300) == found
    assert calls(admin, "eval") == 1
