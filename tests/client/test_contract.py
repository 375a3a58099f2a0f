"""What both caches promise, on every kind of server."""

from dataclasses import dataclass
from typing import Any

import fakeredis
import pytest
import redis

from cachectl.protocol.entries import AWAITED
from cachectl.sandbox.processes import wait_until
from tests.client.support import Address, Origin, User, lease_of, never, start


@dataclass
class Backend:
    open: Any
    admin: Any


@pytest.fixture(params=["standalone", "sentinel", "cluster", "fakeredis"])
def backend(request, flavour, open_cache, url, admin):
    server = url
    if request.param == "sentinel":
        group = request.getfixturevalue("sentinel_group")
        server, admin = group.url, group.primary.client()
        admin.flushall()
    elif request.param == "cluster":
        server = request.getfixturevalue("cluster").url
        admin = redis.RedisCluster.from_url(server)
    elif request.param == "fakeredis":
        shared = fakeredis.FakeServer()
        kind = fakeredis.FakeRedis if flavour == "threads" else fakeredis.FakeAsyncRedis
        server, admin = kind(server=shared), fakeredis.FakeRedis(server=shared)
    with admin:
        yield Backend(lambda **settings: open_cache(server, **settings), admin)


def test_a_value_loads_once_and_lives_under_its_own_key(backend):
    first, second = backend.open(local_ttl=60), backend.open()
    user = User(7, "Zoë", [Address("Oslo")])
    assert first.get_or_load("user:7", lambda: user, 300, type=User) == user
    assert first.get_or_load("user:7", never, 300, type=User) == user
    assert second.get_or_load("user:7", never, 300, type=User) == user
    assert 200_000 < backend.admin.pttl("user:7") <= 345_000
    assert (first.stats().total.misses, first.stats().total.local_hits) == (1, 1)
    assert second.stats().total.redis_hits == 1
    assert first.stats().total.redis_errors == 0


def test_empty_values_load_once(backend):
    cache = backend.open(local_ttl=0)
    for index, value in enumerate([None, 0, "", [], False, {}]):
        origin = Origin(value)
        results = [cache.get_or_load(f"k:{index}", origin, 300) for _ in range(2)]
        assert repr(results) == repr([value, value])
        assert origin.loads == 1
    assert 0 < backend.admin.pttl("k:0") <= 34_500


def test_an_invalidation_reaches_every_tier(backend):
    writer, reader, origin = backend.open(local_ttl=600), backend.open(local_ttl=600), Origin()
    assert [cache.get_or_load("k", origin, 900) for cache in (writer, reader)] == ["old", "old"]
    assert reader.stats().local_entries == 1
    origin.value = "new"
    assert writer.invalidate("k") is True
    assert writer.get_or_load("k", origin, 900) == "new"
    wait_until(lambda: reader.get_or_load("k", origin, 900) == "new", "the bus")
    assert origin.loads == 2


@pytest.mark.parametrize("evictor", ["itself", "another", "del"])
def test_a_stale_set_is_refused(backend, evictor):
    cache, other, origin = backend.open(), backend.open(), Origin(held=True)
    slow = start(cache.get_or_load, "k", origin, 300)
    origin.await_load()
    origin.value = "new"
    {"itself": cache.invalidate, "another": other.invalidate, "del": backend.admin.delete}[evictor](
        "k"
    )
    late = start(cache.get_or_load, "k", origin, 300)
    origin.release()
    assert (slow.result(), late.result()) == ("old", "new")
    assert [each.get_or_load("k", never, 300) for each in (cache, other)] == ["new", "new"]
    assert cache.stats().total.stale_sets_refused == 1


def test_callers_in_two_caches_share_one_load(backend):
    first, second, origin = backend.open(), backend.open(), Origin(held=True)
    reads = [start(first.get_or_load, "k", origin, 300) for _ in range(10)]
    origin.await_load()
    reads += [start(second.get_or_load, "k", origin, 300) for _ in range(10)]
    wait_until(lambda: lease_of(backend.admin, "k") == AWAITED, "a waiter")
    origin.release()
    assert [read.result() for read in reads] == ["old"] * 20
    assert origin.loads == 1


def test_a_batch_loads_its_misses_in_one_call(backend):
    cache, asked = backend.open(local_ttl=0), []

    def load(keys) -> dict[str, Address]:
        asked.append(keys)
        return {key: Address(key) for key in keys if key != "a:3"}

    keys = [f"a:{n}" for n in range(12)]
    cache.get_or_load("a:1", lambda: Address("cached"), 300, type=Address)
    expected = {key: Address(key) for key in keys} | {"a:1": Address("cached"), "a:3": None}
    for _ in range(2):
        found = cache.get_or_load_many([*keys, "a:0"], load, 300)
        assert list(found.items()) == list(expected.items())
    assert asked == [[key for key in keys if key != "a:1"]]
    assert cache.get_or_load_many([], never, 300) == {}
    cache.invalidate(*keys)
    assert not any(backend.admin.exists(key) for key in keys)


def test_foreign_content_is_a_counted_miss(backend):
    cache = backend.open(local_ttl=0)
    cache.get_or_load("wrong-shape", lambda: "text", 300)
    entry = backend.admin.get("wrong-shape")
    junk = {
        "pickle": b"cos\nabort\n(tR.",
        "empty": b"",
        "newer": entry[:3] + b"\x02" + entry[4:],
        "cut": entry[:-2],
    }
    for key, raw in junk.items():
        backend.admin.set(key, raw)
    for key in [*junk, "wrong-shape"]:
        assert cache.get_or_load(key, lambda: 5, 300, type=int) == 5
        assert cache.get_or_load(key, never, 300, type=int) == 5
        assert backend.admin.pttl(key) > 0
    backend.admin.hset("hash", "field", "data")
    assert cache.get_or_load("hash", lambda: 5, 300) == 5
    assert backend.admin.hgetall("hash") == {b"field": b"data"}
    assert (cache.stats().total.unreadable, cache.stats().total.misses) == (6, 7)
