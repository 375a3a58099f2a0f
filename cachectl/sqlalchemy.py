"""Evictions that follow a SQLAlchemy session's transaction. See docs/fastapi.md."""

import asyncio
import weakref
from collections.abc import Awaitable, Iterable
from typing import Any, overload

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from cachectl.client import AsyncCache, Cache, CacheUsageError
from cachectl.client.guard.bloom_guard import NewIds
from cachectl.client.runtime import Job, run_blocking
from cachectl.client.writes.commits import OnCommit

__all__ = ["invalidate_on_commit"]


class _Evictions:
    """Of one session. They last until its outermost transaction ends, however it ends."""

    def __init__(self, session: Session) -> None:
        self.by_cache: dict[Cache | AsyncCache, OnCommit] = {}
        self.tasks: list[asyncio.Task[None]] = []
        weakref.finalize(session, self._abandon).atexit = False

    def run(self, cache: Cache | AsyncCache, job: Job) -> None:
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

    def mark(self) -> None:
        for cache, each in list(self.by_cache.items()):
            self.run(cache, each.mark())

    def end(self, bind: object) -> None:
        # A session on a connection that has its own transaction commits nothing yet.
        outer = bind.get_transaction() if isinstance(bind, Connection) else None
        while self.by_cache:
            cache, each = self.by_cache.popitem()
            if outer and outer.is_active:
                self.run(cache, each.mark())
                each.end_after(lambda: outer.is_active)
                continue
            try:
                self.run(cache, each.end())
            finally:
                each.abandon()

    def _abandon(self) -> None:
        for each in self.by_cache.values():
            each.abandon()


# On the class, since a session's listeners cannot be added to from inside one of its events.
@event.listens_for(Session, "before_commit")
def _before_commit(session: Session) -> None:
    if evictions := session.info.get(__name__):
        evictions.mark()


@event.listens_for(Session, "after_transaction_end")
def _after_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (evictions := session.info.get(__name__)):
        evictions.end(session.bind)


def _in_an_async_sessions_event() -> bool:
    from sqlalchemy.util.concurrency import in_greenlet

    return in_greenlet()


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
    if isinstance(cache, AsyncCache) and inner is session and not _in_an_async_sessions_event():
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
    if isinstance(cache, Cache) or _in_an_async_sessions_event():
        evictions.run(cache, job)
        return None
    evictions.tasks.append(asyncio.create_task(job))
    return evictions.tasks[-1]
