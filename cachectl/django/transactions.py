"""Evictions that follow a Django transaction."""

import weakref
from collections.abc import Iterable
from typing import Any

from django.db import transaction

from cachectl.client import Cache, CacheUsageError, Key
from cachectl.client.databases.django import is_in_transaction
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

    `cache` is a `Cache`, or one of Django's caches that has our backend.
    """
    if isinstance(getattr(cache, "cache", None), Cache):
        cache, keys = cache.cache, tuple(Key(cache.make_key(key)) for key in keys)
    if not isinstance(cache, Cache):
        raise CacheUsageError(
            "invalidate_on_commit takes a Cache, or a cache whose BACKEND is cachectl's",
            "Django's transactions are blocking, so an AsyncCache will not do: clone one.",
        )
    pending = OnCommit(cache)
    pending.add(keys, tags, guard)

    def evict() -> None:
        run_blocking(pending.end())

    connection = transaction.get_connection(using)
    if not (connection.in_atomic_block and is_in_transaction(connection)):
        if connection.connection and not connection.autocommit and not connection.in_atomic_block:
            raise CacheUsageError("with autocommit off, Django does not tell of a commit")
        evict()
        return
    # Django has no hook for a rollback, but it drops its callbacks then.
    weakref.finalize(evict, pending.abandon).atexit = False
    transaction.on_commit(evict, using)
    pending.begin()
    run_blocking(pending.mark())
