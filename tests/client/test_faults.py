"""A Redis fault never reaches a reader."""

import signal
import threading

import pytest
import redis

from cachectl.client import LoadTimeout
from cachectl.sandbox.processes import wait_until
from tests.client.support import OnALoop, Origin, calls, never, start


def caches_again(cache, key):
    def hit():
        before = cache.stats().total.redis_hits
        assert cache.get_or_load(key, lambda: "value", 300) == "value"
        return cache.stats().total.redis_hits > before

    wait_until(hit, "a hit")


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_reads_go_on_through_an_outage(open_cache, proxy, fault):
    cache = open_cache(proxy.url, local_ttl=0, redis_timeout=0.1, breaker_cooldown=0.05)
    caches_again(cache, "before")
    getattr(proxy, fault)()
    assert [cache.get_or_load("k", lambda n=n: n, 300) for n in range(5)] == [0, 1, 2, 3, 4]
    assert cache.stats().breaker_open
    assert cache.stats().total.redis_errors >= 5
    proxy.restore()
    caches_again(cache, "after")


def test_an_open_breaker_sends_no_read_but_lets_an_eviction_try(open_cache, proxy, admin):
    cache = open_cache(proxy.url, breaker_cooldown=600)
    proxy.kill()
    for _ in range(3):
        cache.get_or_load("k", Origin(), 300)
    proxy.restore()
    assert cache.get_or_load("k", Origin(), 300) == "old"
    assert calls(admin, "get") == 0
    assert cache.invalidate("k")
    assert not cache.stats().breaker_open


def test_a_timed_out_reply_reaches_nobody_else(open_cache, proxy):
    cache = open_cache(proxy.url, local_ttl=0, redis_timeout=0.1, max_connections=1)
    caches_again(cache, "b")
    open_cache().get_or_load("a", lambda: "of a", 300)
    proxy.freeze()
    assert cache.get_or_load("a", lambda: "loaded", 300) == "loaded"
    proxy.restore()
    caches_again(cache, "b")


def test_a_job_queues_time_limit_is_not_taken_for_a_fault(open_sync, proxy):
    class TimeIsUp(Exception): ...

    def interrupt(*_):
        raise TimeIsUp

    cache, before = open_sync(proxy.url, local_ttl=0), signal.signal(signal.SIGUSR1, interrupt)
    cache.get_or_load("k", Origin(), 300)
    proxy.freeze()
    threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    with pytest.raises(TimeIsUp):
        cache.get_or_load("k", never, 300)
    signal.signal(signal.SIGUSR1, before)
    proxy.restore()
    assert (cache.get_or_load("k", never, 300), cache.stats().total.redis_errors) == ("old", 0)


def test_an_outage_keeps_singleflight_and_the_cap_on_loads(open_cache, proxy):
    proxy.kill()
    cache, origin = open_cache(proxy.url, max_loads=2), Origin(held=True)
    reads = [start(cache.get_or_load, key, origin, 300) for key in "ab"]
    wait_until(lambda: origin.loads == 2, "both slots to fill")
    for key in "ac":
        with pytest.raises(LoadTimeout):
            cache.get_or_load(key, origin, 300, timeout=0.05)
    assert origin.loads == 2
    reads.append(start(cache.get_or_load, "d", origin, 300))
    origin.release()
    assert [read.result() for read in reads] == ["old"] * 3


def test_the_pool_is_bounded(open_cache, server):
    cache = open_cache(server.url, max_connections=2, lease=60, tracking=False)
    together = threading.Barrier(30)

    def read(key):
        together.wait()
        return cache.get_or_load(key, lambda: key, 300)

    with server.client() as client:
        before = client.info("stats")["total_connections_received"]
        reads = [start(read, f"k:{n}") for n in range(30)]
        assert [read.result() for read in reads] == [f"k:{n}" for n in range(30)]
        assert client.info("stats")["total_connections_received"] - before <= 3  # and the bus
        assert cache.stats().total.redis_errors == 0
        cache.close()
        wait_until(lambda: len(client.client_list()) == 1, "the connections to close")


def test_a_restart_costs_no_error(open_cache, server):
    cache = open_cache(server.url, local_ttl=0, health_check_interval=0, publish_interval=0)
    caches_again(cache, "k")
    server.kill()
    server.start()
    assert [cache.get_or_load("k", load, 300) for load in (Origin("new"), never)] == ["new"] * 2
    assert cache.stats().total.redis_errors == 0


def test_a_full_server_still_serves_and_evicts(open_cache, server):
    cache, origin = open_cache(server.url, local_ttl=0), Origin(held=True)
    cache.get_or_load("kept", Origin(), 300)
    loading = start(cache.get_or_load, "midway", origin, 300)
    origin.await_load()
    with server.client() as client:
        client.config_set("maxmemory", 1)
        origin.release()
        assert loading.result() == "old"
        assert cache.get_or_load("new", lambda: 1, 300) == 1
        assert cache.get_or_load("kept", never, 300) == "old"
        assert cache.invalidate("kept")
        assert client.exists("kept", "midway", "new") == 0


def test_a_replica_serves_hits_and_loads_misses(open_cache, sandbox, server):
    open_cache(server.url).get_or_load("kept", Origin(), 300)
    cache = open_cache(sandbox.replica(server).url)
    assert cache.get_or_load("kept", never, 300) == "old"
    assert cache.get_or_load("new", lambda: 1, 300) == 1


def test_missing_grants_and_passwords_are_logged_without_secrets(open_sync, server, caplog):
    with server.client() as client:
        client.execute_command(
            "ACL", "SETUSER", "app", "on", ">hunter2", "~user:*", "resetchannels", "+@all"
        )
    narrow = open_sync(server.url.replace("//", "//app:hunter2@"))
    caches_again(narrow, "user:7")  # in Redis, since without the bus there is no tier
    assert narrow.invalidate("user:7")
    assert narrow.get_or_load("token:opensesame", lambda: 1, 300) == 1
    locked_out = open_sync(server.url.replace("//", "//app:hunter3@"))
    assert locked_out.get_or_load("user:7", lambda: 1, 300) == 1
    assert "NOPERM" in caplog.text
    assert "rejected the user name or password" in caplog.text
    assert "hunter" not in caplog.text
    assert "opensesame" not in caplog.text


@pytest.fixture
def both_flavours(open_sync):
    opened = []

    def open_both(url):
        settings = {"local_ttl": 0, "redis_timeout": 1}
        opened.append(OnALoop(url, **settings))
        return [open_sync(url, **settings), opened[-1]]

    yield open_both
    for cache in opened:
        cache.close()


def test_sentinel_failover_is_followed(both_flavours, sandbox):
    group = sandbox.sentinel()
    caches = both_flavours(group.url)
    for cache in caches:
        caches_again(cache, "before")
    group.primary.kill()
    for index, cache in enumerate(caches):
        caches_again(cache, f"after:{index}")
        wait_until(lambda cache=cache: cache.stats().bus_connected, "the bus")
    with group.replica.client() as promoted:
        assert promoted.exists("after:0", "after:1") == 2


def test_a_cluster_is_followed_through_a_migration_and_a_dead_shard(both_flavours, sandbox):
    cluster = sandbox.cluster("cluster-require-full-coverage no", "cluster-node-timeout 60000")
    caches = both_flavours(cluster.url)
    source, target = (node.client() for node in cluster.primaries[:2])
    slot = redis.crc.key_slot(b"b")
    source_id, target_id = (each.execute_command("CLUSTER", "MYID") for each in (source, target))
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    for index, cache in enumerate(caches):
        caches_again(cache, f"{{b}}asked:{index}")
    for each in (target, source):
        each.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    for cache in caches:
        assert cache.get_or_load("{b}asked:0", never, 300) == "value"
    cluster.primaries[2].kill()
    for cache in caches:
        assert [cache.get_or_load("a", lambda: 1, 300) for _ in range(4)] == [1] * 4
        assert cache.stats().breaker_open
        assert cache.get_or_load("{b}asked:0", never, 300) == "value"
