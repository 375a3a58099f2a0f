"""Marks, the replay after a failover, and tracking: no old value outlasts its write."""

import asyncio

import pytest
import redis

from cachectl.client import AsyncCache, Cache
from cachectl.protocol.entries import MARKED
from cachectl.sandbox.processes import wait_until
from tests.client.support import CALM, Origin, lease_of, never, start


def test_a_marked_key_is_loaded_and_not_stored(open_cache, admin):
    writer, reader, origin = open_cache(), open_cache(local_ttl=0), Origin()
    reader.get_or_load("k", origin, 900)
    with writer.invalidating("k"):
        for origin.value in ("before the commit", "after it"):
            assert reader.get_or_load("k", origin, 900) == origin.value
    assert not admin.exists("k")
    assert reader.get_or_load("k", origin, 900) == reader.get_or_load("k", never, 900)


def test_a_mark_outlasts_other_writers_and_a_plain_del(open_cache, admin):
    first, second = open_cache(lease=0.6), open_cache()
    with first.invalidating("k"):
        with second.invalidating("k"):
            pass
        second.invalidate("k")
        assert lease_of(admin, "k") == MARKED
        admin.delete("k")
        wait_until(lambda: lease_of(admin, "k") == MARKED, "its renewal")
        assert 0 < admin.pttl("k") <= 1801


def test_a_read_under_a_mark_shares_no_older_load(open_cache):
    writer, reader, origin = open_cache(), open_cache(), Origin(held=True)
    with writer.invalidating("k"):
        early = start(reader.get_or_load, "k", origin, 900)
        origin.await_load()
        origin.value = "new"
        late = start(reader.get_or_load, "k", origin, 900)
        origin.release()
        assert (early.result(), late.result()) == ("old", "new")


def test_nothing_that_is_loaded_inside_the_block_is_stored(open_sync, admin):
    cache = open_sync()
    cache.get_or_load("other", lambda: "hit", 900)
    with cache.invalidating() as keys:
        keys += ["k"]
        assert lease_of(admin, "k") == MARKED
        assert cache.get_or_load("count", lambda: "uncommitted", 900) == "uncommitted"
        assert cache.get_or_load("other", never, 900) == "hit"
    assert cache.get_or_load("count", lambda: "committed", 900) == "committed"
    assert admin.exists("k", "count") == 1


def test_an_async_block_can_wait_for_a_late_mark(url, admin):
    async def main():
        async with AsyncCache(url, **CALM) as cache, cache.invalidating() as keys:
            await keys.add("a")
            assert lease_of(admin, "a") == MARKED
            keys.append("b")

    asyncio.run(main())
    assert not admin.exists("a", "b")


def test_a_full_server_still_takes_a_mark(server):
    client = server.client()
    client.config_set("maxmemory", 1)
    with Cache(server.url, **CALM) as cache, cache.invalidating("k"):
        assert lease_of(client, "k") == MARKED


def test_evictions_need_no_scripts(server):
    client = server.client()
    client.set("k", 1)
    client.execute_command("ACL", "SETUSER", "default", "-eval", "-evalsha")
    with Cache(server.url, **CALM) as cache:
        assert cache.invalidate("k")
    assert not client.exists("k")


@pytest.mark.parametrize("rules", ["+info", "-info"])
def test_a_restart_from_a_dump_revives_nothing(sandbox, open_cache, rules):
    server = sandbox.redis(f"user default on nopass ~* &* +@all {rules}")
    cache, origin = open_cache(server.url), Origin()
    cache.get_or_load_many(["k", "kept"], lambda keys: dict.fromkeys(keys, "old"), 900)
    server.client().save()
    origin.value = "new"
    cache.invalidate("k")
    server.kill()
    server.start()
    assert cache.get_or_load("k", origin, 900) == "new"
    wait_until(lambda: b"old" not in (server.client().get("k") or b""), "the replay")
    assert server.client().exists("kept")


def test_a_lost_connection_alone_replays_nothing(open_cache, admin):
    cache = open_cache(local_ttl=0)
    cache.invalidate("k")
    cache.get_or_load("k", lambda: 1, 900)
    admin.client_kill_filter(_type="normal", skipme=True)
    assert cache.get_or_load("k", never, 900) == 1


def test_a_promoted_replica_that_missed_an_eviction(sandbox, open_cache):
    group = sandbox.sentinel()
    primary, replica = group.primary.client(), group.replica.client()
    cache = open_cache(group.url)
    cache.get_or_load("k", lambda: "old", 900)
    old = primary.get("k")
    cache.invalidate("k")
    primary.wait(1, 0)
    replica.config_set("replica-read-only", "no")
    wait_until(lambda: not replica.exists("k"), "replication")
    replica.set("k", old)  # as if the eviction had never reached it
    wait_until(lambda: _fails_over(group), "Sentinel to start a failover")
    wait_until(lambda: _lacks(replica, "k"), "the replay")


def test_a_clusters_new_primary_gets_the_recent_evictions(sandbox, open_cache):
    cluster, keys = sandbox.cluster(shards=2, replicas=1), [f"row:{n}" for n in range(20)]
    cache = open_cache(cluster.url, local_ttl=0)
    cache.invalidate(*keys)
    # Stored after the eviction, which to the new primary looks the same as a revived value.
    cache.get_or_load_many(keys, lambda missing: dict.fromkeys(missing, "old"), 900)
    cluster.replicas[0].client().execute_command("CLUSTER", "FAILOVER", "TAKEOVER")

    def read():
        return cache.get_or_load_many(keys, lambda missing: dict.fromkeys(missing, "new"), 900)

    wait_until(lambda: set(read().values()) == {"new"}, "the replay")


def _lacks(client, key):
    try:
        return not client.exists(key)
    except redis.ConnectionError:  # Sentinel drops every client
        return False


def _fails_over(group):
    try:
        return group.sentinel.client().execute_command("SENTINEL", "FAILOVER", "cache")
    except redis.ResponseError:
        return False


CHANGES = {
    "del": lambda client, key: client.delete(key),
    "expire": lambda client, key: client.pexpire(key, 20),
    "set": lambda client, key: client.set(key, "foreign"),
    "flush": lambda client, key: client.flushdb(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_anyones_change_reaches_the_in_process_tier(open_cache, admin, change):
    cache = open_cache(local_ttl=900)
    for key in ("user:7", "page/1", "greeting"):
        cache.get_or_load(key, lambda: "old", 900)
        CHANGES[change](admin, key)
        wait_until(lambda k=key: cache.get_or_load(k, lambda: "new", 900) == "new", "the change")


def test_on_every_shard_of_a_cluster(sandbox):
    url, keys = sandbox.cluster(shards=2).url, [f"row:{n}" for n in range(20)]
    with Cache(url, local_ttl=900, **CALM) as cache, redis.RedisCluster.from_url(url) as client:

        def read(value):
            return set(
                cache.get_or_load_many(keys, lambda k: dict.fromkeys(k, value), 900).values()
            )

        wait_until(lambda: read("old") and cache.stats().tracking, "tracking")
        client.delete(*keys)
        wait_until(lambda: read("new") == {"new"}, "the change")


def test_our_own_stores_and_other_databases_leave_copies_alone(open_cache, shared_server, admin):
    cache = open_cache(local_ttl=900)
    cache.get_or_load("user:1", lambda: 1, 900)
    wait_until(lambda: cache.stats().tracking, "tracking")
    cache.get_or_load("user:2", lambda: 2, 900)
    shared_server.client(db=1).set("user:2", "another's")
    admin.delete("user:1")
    wait_until(lambda: cache.stats().local_entries == 1, "the change")
    assert (cache.get_or_load("user:2", never, 900), cache.stats().total.local_hits) == (2, 1)


@pytest.mark.parametrize("rules", ["&* -client", "resetchannels &cachectl:*"])
def test_without_tracking_the_tier_still_works_and_nothing_is_logged(sandbox, caplog, rules):
    server = sandbox.redis(f"user app on >pw ~* +@all {rules}")
    with Cache(server.url.replace("//", "//app:pw@"), local_ttl=900, **CALM) as cache:
        cache.get_or_load("k", lambda: 1, 900)
        wait_until(server.client().acl_log, "its attempt")
        cache.get_or_load("k", never, 900)
        assert (cache.stats().total.local_hits, cache.stats().tracking) == (1, False)
    assert not caplog.records
