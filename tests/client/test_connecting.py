"""Connecting as an application's own client does. tests/protocol has every kind of URL."""

import pytest
import redis
import redis.asyncio

from cachectl.client import AsyncCache, Cache, CacheUsageError
from cachectl.sandbox.launcher import SERVICE
from cachectl.sandbox.processes import wait_until
from tests.client.support import never


@pytest.fixture
def api(flavour):
    return redis if flavour == "threads" else redis.asyncio


def assert_caches(cache):
    keys = ["a", "b", "c"]
    found = cache.get_or_load_many(keys, lambda missing: dict.fromkeys(missing, "é"), 300)
    assert found == cache.get_or_load_many(keys, never, 300) == dict.fromkeys(keys, "é")
    wait_until(lambda: cache.stats().bus_connected, "the bus")
    assert cache.stats().total.redis_errors == 0


def test_the_bus_of_another_database(open_cache, shared_server):
    assert_caches(open_cache(shared_server.url[:-1] + "3"))
    assert shared_server.client().pubsub_channels("*:3") == [b"cachectl:bus:3"]


def test_a_tls_client(open_cache, api, shared_sandbox):
    server, ca = shared_sandbox.redis(tls=True, password="pw"), shared_sandbox.certificates.ca
    options = {"ssl": True, "ssl_ca_certs": str(ca), "password": "pw", "db": 1}
    assert_caches(open_cache(api.Redis(host="localhost", port=server.port, **options)))


def test_a_client_lends_its_address_but_not_its_habits(open_cache, api, shared_server, proxy):
    habits = {"decode_responses": True, "protocol": 3, "socket_timeout": None}
    assert_caches(open_cache(api.Redis(host="127.0.0.1", port=shared_server.port, **habits)))
    proxy.freeze()
    cache = open_cache(api.Redis(host="127.0.0.1", port=proxy.port, **habits), redis_timeout=0.05)
    assert cache.get_or_load("a", lambda: "loaded", 300) == "loaded"


def test_a_cluster_client(open_cache, api, cluster):
    assert_caches(open_cache(api.RedisCluster.from_url(cluster.url)))


def test_a_cluster_entered_through_a_replica(open_cache, cluster):
    assert_caches(open_cache(cluster.replicas[0].url))


def test_a_sentinel_client(open_cache, api, sentinel_group):
    sentinel = api.Sentinel([("127.0.0.1", sentinel_group.sentinel.port)], password="s3cret")
    assert_caches(open_cache(sentinel.master_for(SERVICE)))
    with pytest.raises(CacheUsageError, match="points at replicas"):
        open_cache(sentinel.slave_for(SERVICE))


def test_a_client_of_the_other_flavour_is_refused(url):
    with pytest.raises(CacheUsageError, match="blocking client"):
        Cache(redis.asyncio.Redis.from_url(url))
    with pytest.raises(CacheUsageError, match="blocking client"):
        AsyncCache(redis.Redis.from_url(url))
