"""Evictions that follow a Django transaction."""

import weakref
from collections.abc import Iterable
from typing import Any

from django.db import transaction

from cachectl.client import Cache, CacheUsageError, Key
from cachectl.client.databases.django import is_in_a_test_case
from cachectl.client.guard.bloom_guard import NewIds
from cachectl.client.runtime import run_blocking
from cachectl.client.writes.commits import OnCommit


def invalidate_on_commit(
    cache: Any,
    *keys: str,
    tags: Iterable[str] = (),
    guard: NewIds = None,
    using: str | None = None,
) -> None:
    """Mark the keys and tags now, and evict them when the transaction ends; with none, at once.

    `cache` is a `Cache`, or one of Django's caches. With another backend than ours, as in tests,
    the keys are only deleted.
    """
    connection = transaction.get_connection(using)
    if connection.connection and not connection.autocommit and not connection.in_atomic_block:
        raise CacheUsageError("with autocommit off, Django does not report when a commit happens")
    # A TestCase never commits, so its marks would keep the cache off for the rest of the test.
    will_commit = connection.in_atomic_block and not is_in_a_test_case(connection)
    if isinstance(getattr(cache, "cache", None), Cache):
        cache, keys = cache.cache, tuple(Key(cache.make_key(key)) for key in keys)
    elif hasattr(cache, "delete_many") and not (tags or guard):
        if will_commit:
            transaction.on_commit(lambda: cache.delete_many(keys), using, robust=True)
        else:
            cache.delete_many(keys)
        return
    if not isinstance(cache, Cache):
        raise CacheUsageError(
            "invalidate_on_commit takes a Cache; to evict only keys, it also takes one of Django's "
            "caches",
            "Django's transactions are blocking, so if you use an AsyncCache, also make a Cache "
            "with the same URL and prefix.",
        )
    pending = OnCommit(cache)
    pending.add(keys, tags, guard)

    def evict() -> None:
        run_blocking(pending.end())

    if not will_commit:
        evict()
        return
    # Django has no hook for a rollback, but it drops its callbacks then.
    weakref.finalize(evict, pending.abandon).atexit = False
    transaction.on_commit(evict, using)
    pending.begin()
    run_blocking(pending.mark())
