"""With enabled=False, every call runs its function, and Redis hears nothing."""

import threading

import pytest

from cachectl.client import BloomGuard, Cache, CacheUsageError
from tests.client.support import Origin
from tests.client.test_counters import NEVER, Database


def test_nothing_reaches_redis(open_cache, admin):
    cache, origin, db = open_cache(enabled=False), Origin(object()), Database()
    before = admin.info("stats")["total_connections_received"]
    for _ in range(2):
        assert cache.get_or_load("k", origin, 900, tags=["t"]) is origin.value
        assert cache.get_or_load_many(["a", "b"], lambda _: {"a": 1}, 9) == {"a": 1, "b": None}
    assert cache.invalidate("k", guard=BloomGuard("users").id(7))
    assert cache.invalidate_tags("t")
    with cache.invalidating("k"), cache.writing("other", 900, tags=["t"]) as entry:
        entry.value = 1
    cache.counter("views", db, NEVER).add("a", 2)
    assert (origin.loads, db.totals) == (2, {"a": 2})
    cache.close()
    assert admin.info("stats")["total_connections_received"] == before


def test_it_needs_no_server_and_starts_no_thread():
    threads = set(threading.enumerate())
    cache, origin = Cache(None, enabled=False), Origin()
    get = cache.cached("row:{id}", 900)(lambda id: origin())
    cache.check()
    assert (get(1), get(1), get.invalidate(1), origin.loads) == ("old", "old", True, 2)
    assert set(threading.enumerate()) <= threads
    with pytest.raises(CacheUsageError, match="pattern"):  # a test still finds the mistake
        cache.invalidate("row:*")


def test_a_failed_flush_is_tried_again_with_its_id():
    db = Database()
    with Cache(None, enabled=False) as cache:
        views = cache.counter("views", db, NEVER)
        db.gate.value = OSError()
        views.add("a")
        db.gate.value = None
        views.add("a", 10)
    assert (db.totals, db.calls[0]) == ({"a": 11}, db.calls[1])
