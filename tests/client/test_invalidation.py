"""Evictions, their replay, and the in-process tier that depends on them."""

import pytest

from cachectl.client import InvalidationFailed, Settings
from cachectl.client.reads.request import Spec
from cachectl.client.runtime import Threads
from cachectl.client.storage.local import LocalState
from cachectl.client.telemetry import FamilyCounters
from cachectl.protocol import bus
from cachectl.protocol.entries import FREE, VALUE, Entry
from cachectl.sandbox.processes import wait_until
from tests.client.support import Origin, calls, never


def test_nobody_sees_a_mutation(open_cache):
    cache, row = open_cache(local_ttl=60), {"tags": ["a"]}
    cache.get_or_load("k", lambda: row, 300)["tags"].append("by the first caller")
    row["tags"].append("by the loader")
    cache.get_or_load("k", never, 300)["tags"].append("by the second caller")
    assert cache.get_or_load("k", never, 300) == {"tags": ["a"]}


def test_a_copy_lives_no_longer_than_its_key_or_its_own_ttl(open_cache, admin):
    long_lived, short_lived = open_cache(local_ttl=600, beta=0), open_cache(local_ttl=0.1)
    long_lived.get_or_load("a", Origin(), 0.1)
    wait_until(lambda: not admin.exists("a"), "the expiry")
    assert long_lived.get_or_load("a", lambda: "new", 300) == "new"
    short_lived.get_or_load("b", Origin(), 300)
    admin.delete("b")
    wait_until(lambda: short_lived.stats().local_entries == 0, "the sweep")
    assert short_lived.get_or_load("b", lambda: "new", 300) == "new"


def test_the_tier_is_bounded_in_bytes(open_sync):
    cache = open_sync(local_ttl=600, local_max_bytes=10_000)
    for n in range(30):
        cache.get_or_load(f"k:{n}", lambda: "x" * 1000, 300)
    cache.get_or_load("huge", lambda: "x" * 20_000, 300)
    assert 5000 < cache.stats().local_bytes <= 10_000
    cache.get_or_load("k:29", never, 300)
    assert cache.stats().total.local_hits == 1


def test_a_dropped_subscription_leaves_no_stale_copy(open_cache, proxy):
    reader, writer, origin = open_cache(proxy.url, local_ttl=600), open_cache(), Origin()
    reader.get_or_load("k", origin, 900)
    proxy.kill()
    wait_until(lambda: not reader.stats().bus_connected, "the drop")
    origin.value = "new"
    writer.invalidate("k")
    proxy.restore()
    wait_until(lambda: reader.stats().bus_connected, "the reconnection")
    assert reader.get_or_load("k", origin, 900) == "new"


def test_a_silent_subscription_is_noticed(open_cache, proxy):
    cache = open_cache(proxy.url, local_ttl=600, health_check_interval=0.05, redis_timeout=0.3)
    wait_until(lambda: cache.get_or_load("k", Origin(), 900) and cache.stats().local_entries, "it")
    proxy.freeze()
    wait_until(lambda: not cache.stats().local_entries, "the health check")
    proxy.kill()


@pytest.mark.parametrize(
    ("message", "left"),
    [(bus.message("evict", ["a"]), 1), (bus.message("clear"), 0), (b'{"v":2}', 0), (b"\xff", 0)],
)
def test_other_programs_can_use_the_bus(open_sync, admin, message, left):
    cache = open_sync(local_ttl=600)
    cache.get_or_load_many(["a", "b"], lambda keys: dict.fromkeys(keys, 1), 900)
    assert admin.publish("cachectl:bus:1", message) == 0
    admin.publish("cachectl:bus:0", message)
    wait_until(lambda: cache.stats().local_entries == left, "the message")


def test_a_second_eviction_removes_what_a_lagging_replica_loaded(open_cache, admin):
    cache = open_cache(local_ttl=600)
    cache.invalidate("k", again_after=1)
    cache.get_or_load("k", Origin(), 900)
    wait_until(lambda: cache.get_or_load("k", lambda: "new", 900) == "new", "the new value")
    assert calls(admin, "del") == 2


@pytest.mark.parametrize("count", [3, 5000, 5001])
def test_many_keys_go_and_a_writers_mark_among_them_stays(open_cache, admin, count):
    cache, other, keys = open_cache(), open_cache(local_ttl=600), [f"k:{n}" for n in range(count)]
    for marked in ([], keys[1:2]):
        other.get_or_load_many(keys[2:], lambda missing: dict.fromkeys(missing, 1), 900)
        admin.rpush(keys[0], "of another type")
        cache.invalidate("unrelated")  # so that it knows its server
        with open_cache().invalidating(*marked):
            assert cache.invalidate(*keys)
            assert admin.keys("k:*") == [key.encode() for key in marked]
            assert other.get_or_load(keys[-1], lambda: 2, 900) == 2


def test_close_sends_a_delayed_eviction(open_cache, admin):
    cache = open_cache(invalidate_again_after=0.3)
    cache.invalidate("k")
    admin.set("k", "from the replica")
    cache.close()
    assert admin.keys() == []


def test_a_write_block_evicts_when_it_ends(open_cache, admin):
    cache = open_cache()
    admin.mset(dict.fromkeys("abc", 1))
    with cache.invalidating("a") as keys:
        keys.append("b")
        assert admin.get("a") != b"1"
    assert admin.exists("a", "b") == 0
    with pytest.raises(ZeroDivisionError), cache.invalidating("c"):
        _ = 1 / 0
    assert not admin.exists("c")


def test_a_failed_eviction_does_not_hide_the_blocks_error(open_cache, proxy):
    proxy.kill()
    with pytest.raises(ZeroDivisionError) as caught, open_cache(proxy.url).invalidating("k"):
        _ = 1 / 0
    assert "could not evict" in caught.value.__notes__[0]


def test_a_failed_eviction_is_reported_and_replayed(open_cache, proxy, admin):
    cache, other, origin = open_cache(proxy.url), open_cache(local_ttl=600), Origin()
    other.get_or_load("user:7", origin, 900)
    proxy.kill()
    origin.value = "new"
    with pytest.raises(InvalidationFailed, match=r"could not evict \*.*retries"):
        cache.invalidate("user:7")
    assert cache.stats().pending_invalidations == 1
    proxy.restore()
    assert cache.get_or_load("user:7", origin, 900) == "new"
    wait_until(lambda: other.get_or_load("user:7", origin, 900) == "new", "the replay")
    wait_until(lambda: not cache.stats().pending_invalidations, "the queue to empty")
    assert cache.stats().total.failed_invalidations == 1


def test_a_key_is_distrusted_while_redis_reads_but_will_not_delete(open_cache, server):
    cache, origin = open_cache(server.url), Origin()
    cache.get_or_load("k", origin, 900)
    with server.client() as client:
        client.execute_command("ACL", "SETUSER", "default", "-del")
    origin.value = "new"
    with pytest.raises(InvalidationFailed, match="Redis answered"):
        cache.invalidate("k")
    assert cache.get_or_load("k", origin, 900) == "new"


def test_no_failed_eviction_goes_unmentioned(open_sync, proxy, caplog):
    cache = open_sync(proxy.url, raise_on_failed_invalidation=False, max_pending_invalidations=1)
    proxy.kill()
    assert cache.invalidate("a") is False
    assert "Will retry" in caplog.text
    with pytest.raises(InvalidationFailed, match="NOT be retried"):
        cache.invalidate("b")
    cache.close()
    assert "1 evictions that Redis never confirmed" in caplog.text


@pytest.mark.parametrize(
    ("meanwhile", "kept"),
    [
        (lambda local: local.evict(["other"]), ["k"]),
        (lambda local: local.evict(["k"]), []),
        (lambda local: local.reset(trusted=True), []),
    ],
)
def test_a_reply_that_an_eviction_overtook_is_not_kept(meanwhile, kept):
    local = LocalState(Settings(bus=False), Threads(), {})
    flight, _ = local.join("k", Spec(form=None), b"", FamilyCounters("*"), now=0, give_up_at=1)
    meanwhile(local)
    local.finish(flight, Entry(VALUE, FREE, 0, b"", b"1", fresh_s=300), true_at=0, keep=True)
    assert list(local.copies) == kept


def test_more_tags_than_go_at_once(open_cache):
    cache, tags = open_cache(local_ttl=600), [f"t:{n}" for n in range(10_001)]
    for value in (1, 2):
        for tag in tags[::5000]:
            assert cache.get_or_load(tag, lambda value=value: value, 900, tags=[tag]) == value
        assert cache.invalidate_tags(*tags)


def test_an_eviction_finds_its_template_however_that_starts(open_sync, admin):
    cache = open_sync()
    templates = ["user:{id}", "user-{id}", "{id}:user", "user:{id}:cart"]
    for template in templates * 2:
        cache.cached(template, ttl=900)(abs_of)(7)
    assert len(admin.keys("*user*")) == len(templates)
    cache.invalidate(*(template.format(id="007") for template in templates))
    assert admin.keys("*user*") == []


def abs_of(id: int):
    return abs(id)
