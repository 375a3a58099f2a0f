"""An `invalidating` block that a framework's transaction ends. The adapters share it."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cachectl.client.base import BaseCache
from cachectl.client.guard.bloom_guard import GuardedId, NewIds, checked_ids
from cachectl.client.keys.given import Eviction
from cachectl.client.runtime import Job
from cachectl.client.storage.tags import listed_tags
from cachectl.client.writes.writing import Write
from cachectl.errors import InvalidationFailed

log = logging.getLogger("cachectl.client")


class OnCommit:
    def __init__(self, cache: BaseCache[Any]) -> None:
        self._cache, self._write = cache, Write()
        self._keys: list[str] = []
        self._tags: list[str] = []
        self._ids: list[GuardedId] = []
        self._unmarked: list[Eviction] = []

    def add(self, keys: Sequence[str], tags: Iterable[str], guard: NewIds) -> None:
        """Raises for a bad key or tag."""
        listed = listed_tags(tags)
        self._unmarked.append(self._cache._checked_eviction(keys, listed, guard))
        self._keys += keys
        self._tags += listed
        self._ids += checked_ids(guard)

    def begin(self) -> None:
        """From here to the end, what this thread or task loads is not stored."""
        self._write.begin()

    async def mark(self) -> None:
        while self._unmarked:
            await self._cache._running_core().marks.mark(self._write, self._unmarked[0])
            del self._unmarked[:1]

    def end(self) -> Job:
        return self._evict(self._write)

    def evict_now(self) -> Job:
        return self._evict(None)

    async def _evict(self, write: Write | None) -> None:
        """An error from a commit that went through would make its caller write again."""
        cache = self._cache
        try:
            await cache._invalidate(self._keys, cache._again_s(None), self._ids, write, self._tags)
        except InvalidationFailed as error:
            log.error("After a transaction: %s", error)

    def end_after(self, lasts: Callable[[], bool]) -> None:
        """The marks stay until a renewal finds that the transaction is over."""
        self._write.lasts = lasts
        self._write.leave()

    def abandon(self) -> None:
        """Safe in a finalizer. The marks then go with their next renewal."""
        self._write.open, self._write.renew_at = False, 0
