"""Evictions that follow a SQLAlchemy session's transaction. See docs/fastapi.md."""

import asyncio
import weakref
from collections.abc import Awaitable, Iterable
from typing import Any, overload

from sqlalchemy import event
from sqlalchemy.orm import Session, SessionTransaction

from cachectl.client import AsyncCache, Cache, CacheUsageError
from cachectl.client.bloom_guard import NewIds
from cachectl.client.commits import OnCommit
from cachectl.client.runtime import Job, run_blocking

__all__ = ["invalidate_on_commit"]


class _Evictions:
    """Of one session. They last until its outermost transaction ends, however it ends."""

    def __init__(self, session: Session) -> None:
        self.by_cache: dict[Cache | AsyncCache, OnCommit] = {}
        self.tasks: list[asyncio.Task[None]] = []
        event.listen(session, "before_commit", self._mark)
        event.listen(session, "after_transaction_end", self._end)
        weakref.finalize(session, self._abandon).atexit = False

    def _run(self, cache: Cache | AsyncCache, job: Job) -> None:
        if isinstance(cache, Cache):
            return run_blocking(job)
        from sqlalchemy.util import await_only  # it needs greenlet, as AsyncSession does

        return await_only(self._after_tasks(job))

    async def _after_tasks(self, job: Job) -> None:
        try:
            while self.tasks:
                await self.tasks.pop()
        finally:
            await job

    def _mark(self, _: Session) -> None:
        for cache, each in list(self.by_cache.items()):
            self._run(cache, each.mark())

    def _end(self, _: Session, transaction: SessionTransaction) -> None:
        while self.by_cache and transaction.parent is None:
            cache, each = self.by_cache.popitem()
            try:
                self._run(cache, each.end())
            finally:
                each.abandon()

    def _abandon(self) -> None:
        for each in self.by_cache.values():
            each.abandon()


@overload
def invalidate_on_commit(
    session: Any, cache: Cache, *keys: str, tags: Iterable[str] = (), guard: NewIds = None
) -> None: ...
@overload
def invalidate_on_commit(
    session: Any, cache: AsyncCache, *keys: str, tags: Iterable[str] = (), guard: NewIds = None
) -> Awaitable[None]: ...
def invalidate_on_commit(
    session: Any,
    cache: Cache | AsyncCache,
    *keys: str,
    tags: Iterable[str] = (),
    guard: NewIds = None,
) -> Awaitable[None] | None:
    """Mark the keys and tags before the session commits, and evict them when its transaction ends.

    With an `AsyncCache`, awaiting it is optional: the commit waits for the marks.
    """
    session = session() if hasattr(session, "registry") else session
    inner = getattr(session, "sync_session", session)
    if not isinstance(inner, Session) or not isinstance(cache, Cache | AsyncCache):
        raise CacheUsageError("invalidate_on_commit takes a session, a cache, and then keys")
    if isinstance(cache, AsyncCache) and inner is session and not inner._is_asyncio:
        from sqlalchemy.util.concurrency import in_greenlet

        if not in_greenlet():  # as it is in an AsyncSession's event
            raise CacheUsageError("an AsyncCache needs an AsyncSession", "Use Cache.")
    if __name__ not in inner.info:
        inner.info[__name__] = _Evictions(inner)
    evictions: _Evictions = inner.info[__name__]
    each = evictions.by_cache.get(cache) or OnCommit(cache)
    each.add(keys, tags, guard)
    evictions.by_cache[cache] = each
    # With no transaction, the write has either been committed already or is yet to come.
    if inner.in_transaction():
        each.begin()
    job = each.mark() if inner.in_transaction() else each.evict_now()
    if isinstance(cache, Cache):
        return run_blocking(job)
    evictions.tasks.append(asyncio.create_task(job))
    return evictions.tasks[-1]
