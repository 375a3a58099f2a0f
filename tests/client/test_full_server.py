"""A server that is evicting as fast as it can takes locks and marks last."""

import os

import pytest

from cachectl.sandbox.processes import wait_until
from tests.client.support import Origin, never, start
from tests.client.test_counters import NEVER, Database

KEYS = [f"row:{n}" for n in range(20)]


def full_server(sandbox, policy):
    server = sandbox.redis(f"maxmemory-policy {policy}")
    client = server.client()
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 8_000_000)
    churn(client, 8000)
    assert client.info("stats")["evicted_keys"]
    return server, client


def churn(client, count):
    """Entries that are read a few times, and that outlive any lock."""
    with client.pipeline(transaction=False) as pipeline:
        for _ in range(count):
            key = b"page:" + os.urandom(8).hex().encode()
            pipeline.set(key, bytes(1000), ex=3600).strlen(key).strlen(key)
            if len(pipeline) > 300:
                pipeline.execute()
        pipeline.execute()


# Under LRU, a lock or a mark is among the newest keys anyway.
@pytest.mark.parametrize("policy", ["allkeys-lfu", "volatile-lfu", "volatile-ttl"])
def test_marks_and_locks_stay(sandbox, open_sync, policy):
    server, client = full_server(sandbox, policy)
    cache, reader = open_sync(server.url, lease=60), open_sync(server.url, local_ttl=0)
    with cache.invalidating(*KEYS):
        churn(client, 3000)
        assert client.exists(*KEYS) == len(KEYS)
    origin = Origin(held=True)
    loading = start(cache.get_or_load_many, KEYS, lambda keys: dict.fromkeys(keys, origin()), 9000)
    origin.await_load()
    churn(client, 3000)
    client.config_set("maxmemory", 0)
    origin.release()
    assert reader.get_or_load_many(KEYS, never, 9) == loading.result()
    # The value does not inherit its lock's protection.
    assert client.ttl(KEYS[0]) < 11_000
    assert "lfu" not in policy or client.object("freq", KEYS[0]) < 20


def test_a_lock_and_a_mark_end_on_time_although_their_keys_last(sandbox, open_sync):
    server = sandbox.redis("maxmemory-policy volatile-ttl")
    doomed = open_sync(server.url, lease=0.1)
    doomed._core.launch = lambda: None  # it renews nothing, as if it had been killed
    block, hung = doomed.invalidating("marked"), Origin(held=True)
    start(block.__enter__).result()
    start(doomed.get_or_load, "locked", hung, 900)
    hung.await_load()
    assert min(map(server.client().ttl, ["marked", "locked"])) > 86_400
    cache = open_sync(server.url, local_ttl=0)

    def is_stored(key):
        return cache.get_or_load(key, Origin(), 9) and server.client().ttl(key) < 99

    wait_until(lambda: is_stored("marked") and is_stored("locked"), "both to end")
    hung.release()


def test_a_batch_keeps_its_id_when_the_flushers_record_is_evicted(open_sync, admin):
    db = Database()
    views = open_sync().counter("views", db, every=NEVER)
    views.add("a")
    db.gate.value = OSError()  # as if its commit went through, and the reply were lost
    with pytest.raises(OSError):  # noqa: PT011
        views.flush()
    assert admin.delete("cachectl:counter:{views}:flusher")
    db.gate.value = None
    views.flush()
    assert db.calls[0] == db.calls[1]
