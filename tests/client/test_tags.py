"""Tags, and write-through."""

import pytest

from cachectl.client import CacheUsageError, EncodeError, InvalidationFailed
from cachectl.protocol.names import tag_key
from cachectl.sandbox.processes import wait_until
from tests.client.support import Address, Origin, calls, never, start

KEYS = [f"row:{n}" for n in range(12)]


def read_all(cache, value, tags=("rows", "shop:1")):
    found = cache.get_or_load_many(KEYS, lambda keys: dict.fromkeys(keys, value), 900, tags=tags)
    return set(found.values())


def test_a_tag_reaches_every_tier_and_every_reader(anywhere):
    writer, reader, bare = anywhere(local_ttl=900), anywhere(local_ttl=900), anywhere(local_ttl=900)
    assert read_all(writer, 1) == read_all(reader, 2) == read_all(bare, 2, ()) == {1}
    writer.get_or_load("other", lambda: 1, 900, tags=["shop:2"])
    assert writer.invalidate_tags("shop:1")
    assert bare.get_or_load(KEYS[0], lambda: 2, 900) == 2
    assert read_all(writer, 2) == {2}
    wait_until(lambda: read_all(reader, 3) == {2}, "the other tier")
    assert writer.get_or_load("other", never, 900, tags=["shop:2"]) == 1


def test_a_load_under_way_is_outdated_and_holds_nobody_up(anywhere):
    slow, other, origin = anywhere(local_ttl=900), anywhere(), Origin(held=True)
    first = start(slow.get_or_load, "k", origin, 900, tags=["t"])
    origin.await_load()
    other.invalidate_tags("t")
    assert other.get_or_load("k", lambda: "new", 900, tags=["t"]) == "new"
    origin.release()
    assert (first.result(), slow.get_or_load("k", never, 900, tags=["t"])) == ("old", "new")


def test_so_is_one_in_a_process_that_does_not_listen(open_cache):
    slow, origin = open_cache(bus=False, local_ttl=0), Origin(held=True)
    first = start(slow.get_or_load, "k", origin, 900, tags=["t"])
    origin.await_load()
    open_cache().invalidate_tags("t")
    origin.release()
    assert (first.result(), slow.get_or_load("k", lambda: "new", 900)) == ("old", "new")


def test_records_expire_and_a_lost_one_revives_nothing(open_cache, admin):
    cache = open_cache(local_ttl=0)
    cache.get_or_load("long", lambda: 1, 9000, tags=["t"])
    cache.get_or_load("short", lambda: 1, 9, tags=["t"])
    assert admin.ttl("long") < admin.ttl(tag_key("t")) < 11_000
    admin.delete(tag_key("t"))
    cache.get_or_load("third", lambda: 1, 9, tags=["t"])
    assert cache.get_or_load("long", lambda: 2, 9000, tags=["t"]) == 2
    cache.invalidate_tags("t", "never used")
    assert not admin.keys("cachectl:tag:*")


def test_an_entry_from_before_the_tag_is_a_miss(open_cache):
    cache = open_cache(local_ttl=900)
    cache.get_or_load("k", lambda: "untagged", 900)
    assert cache.get_or_load("k", lambda: "tagged", 900, tags=["t"]) == "tagged"


def test_the_costs(open_sync, admin):
    cache = open_sync(local_ttl=0, publish_interval=0, health_check_interval=0, replay_window=0)
    read_all(cache, 1)

    def round_trips(work):
        before = admin.info("stats")["total_reads_processed"]
        work()
        return admin.info("stats")["total_reads_processed"] - before - 1

    assert round_trips(lambda: read_all(cache, 2)) == 1
    deleted = calls(admin, "del")
    assert round_trips(lambda: cache.invalidate_tags("rows")) == 2
    assert calls(admin, "del") == deleted + 1


def test_many_readers_replace_an_outdated_entry_once(open_cache):
    caches, origin = [open_cache() for _ in range(4)], Origin(held=True)
    caches[0].get_or_load("k", lambda: "older", 900, tags=["t"])
    for cache in caches:
        cache.invalidate_tags("t")
    readers = [start(cache.get_or_load, "k", origin, 900, tags=["t"]) for cache in caches]
    origin.await_load()
    origin.release()
    assert ({reader.result() for reader in readers}, origin.loads) == ({"old"}, 1)


def test_a_marked_tag_stores_nothing_and_a_failed_eviction_is_not_trusted(open_cache, proxy):
    # With a bus, the reader would also drop a load that a late notice of the eviction overtook.
    writer, reader = open_cache(proxy.url), open_cache(local_ttl=0, bus=False)
    read_all(reader, 1)
    with writer.invalidating(tags=["rows"]):
        assert (read_all(reader, 2), read_all(reader, 3)) == ({2}, {3})
    assert read_all(reader, 4) == read_all(reader, 5) == {4}
    proxy.kill()
    with pytest.raises(InvalidationFailed):
        writer.invalidate_tags("rows")
    proxy.restore()
    assert read_all(writer, 6) == {6}
    wait_until(lambda: read_all(reader, 6) == {6}, "the replay")


def test_a_decorators_tags_are_templates(open_sync):
    cache, origin = open_sync(local_ttl=900), Origin()

    @cache.cached("product:{shop}:{id}", ttl=900, tags=["products", "shop:{shop}"])
    def product(shop: str, id: int) -> str:
        return origin()

    assert (product("a:b", 1), product("c", 1)) == ("old", "old")
    origin.value = "new"
    cache.invalidate_tags("shop:a:b")
    assert (product("a:b", 1), product("c", 1)) == ("new", "old")
    with pytest.raises(CacheUsageError, match="names no parameter"):
        cache.cached("k:{id}", ttl=9, tags=["shop:{shop}"])(lambda id: 1)
    for bad in (7, [""], [None]):
        with pytest.raises(CacheUsageError, match="a tag must be"):
            cache.get_or_load("k", never, 9, tags=bad)


def test_a_write_is_the_next_reads_hit(anywhere):
    writer, reader = anywhere(), anywhere(local_ttl=900)
    reader.get_or_load("k", lambda: Address("old"), 900, type=Address)
    with writer.writing("k", ttl=900) as entry:
        entry.value = Address("new")
    assert writer.get_or_load("k", never, 900, type=Address) == Address("new")
    wait_until(lambda: reader.get_or_load("k", never, 900, type=Address).city == "new", "the tier")


@pytest.mark.parametrize("other", ["writing", "invalidating", "invalidate"])
def test_overlapping_writers_store_nothing(anywhere, other):
    first, second = anywhere(), anywhere()

    def overlap():
        if other == "invalidate":
            second.invalidate("k")
            return
        with second.writing("k", 900) if other == "writing" else second.invalidating("k") as entry:
            if other == "writing":
                entry.value = "second"

    with first.writing("k", ttl=900) as entry:
        entry.value = "first"
        start(overlap).result()
    assert first.get_or_load("k", lambda: "loaded", 900) == "loaded"


def test_nor_does_one_whose_mark_was_lost_meanwhile(open_cache, admin):
    cache = open_cache(lease=0.3)
    with cache.writing("k", ttl=900) as entry:
        entry.value = "older"
        admin.delete("k")
        wait_until(lambda: admin.exists("k"), "the renewal")
    assert not admin.exists("k")


def test_a_write_that_goes_wrong_only_evicts(open_sync, admin):
    cache = open_sync()
    with cache.writing("no value", 900):
        pass
    with pytest.raises(KeyError), cache.writing("error", 900) as entry:  # noqa: PT012
        entry.value = 1
        raise KeyError
    with cache.writing("bad value", 900) as entry:
        entry.value = object()
    with pytest.raises(EncodeError), open_sync(strict=True).writing("bad value", 900) as entry:
        entry.value = object()
    with cache.invalidating(), cache.writing("inside a transaction", 900) as entry:
        entry.value = 1
    assert not admin.keys("[^c]*")


def test_a_functions_key_is_written_with_its_type_and_tags(open_sync):
    cache, origin = open_sync(), Origin(Address("loaded"))

    @cache.cached("home:{id}", ttl=900, tags=["user:{id}"])
    def home(id: int) -> Address | None:
        return origin()

    for value in (None, Address("written")):
        with cache.writing(home.key(7), ttl=900) as entry:
            entry.value = value
        assert (home(7), origin.loads) == (value, 0)
    cache.invalidate_tags("user:7")
    assert home(7) == Address("loaded")
