"""Marks keys while their rows are being written, so that a writer's death leaves none stale."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from time import perf_counter
from typing import Any, Self

from cachectl.client.keys.given import Eviction
from cachectl.client.runtime import STATE_LOCK, Job
from cachectl.client.writes.invalidation import Invalidator, Stores, mark_life_ms
from cachectl.protocol.settings import Settings


class Write:
    """One `invalidating` block."""

    def __init__(self) -> None:
        self.token = os.urandom(8)
        self.keys: dict[str, None] = {}
        self.open, self.pid = True, os.getpid()
        self.renew_at = 0.0
        self.stores: Stores = {}
        self.lasts: Callable[[], bool] | None = None  # for an end that nothing announces

    def begin(self) -> None:
        WRITES.set((*(each for each in WRITES.get() if each.open and each is not self), self))

    def leave(self) -> None:
        WRITES.set(tuple(each for each in WRITES.get() if each.open and each is not self))


# The blocks that the current code runs inside. A task that one started can outlive it.
WRITES: ContextVar[tuple[Write, ...]] = ContextVar("writes", default=())


def open_writes() -> list[Write]:
    """A child that was forked inside a block never hears of its end."""
    return [write for write in WRITES.get() if write.open and write.pid == os.getpid()]


class WrittenKeys(list[str]):
    """The keys of an `invalidating` block. One that is appended is marked at once."""

    def __init__(self, keys: Iterable[str], mark: Callable[[Sequence[str]], None]) -> None:
        super().__init__(keys)
        self._mark = mark

    def append(self, key: str) -> None:
        self.extend([key])

    def extend(self, keys: Iterable[str]) -> None:
        added = list(keys)
        self._mark(added)
        super().extend(added)

    def __iadd__(self, keys: Iterable[str]) -> Self:  # type: ignore[override,misc]
        self.extend(keys)
        return self


class AsyncWrittenKeys(WrittenKeys):
    """`append` cannot wait for its mark, which `add` does."""

    def __init__(self, keys: Iterable[str], marking: Callable[[Sequence[str]], Job]) -> None:
        super().__init__(keys, self._start)
        self._marking, self._loop = marking, asyncio.get_running_loop()
        self._started: list[Future[None]] = []

    def _start(self, keys: Sequence[str]) -> None:
        self._started.append(asyncio.run_coroutine_threadsafe(self._marking(keys), self._loop))

    async def settle(self) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, self._started))

    async def add(self, *keys: str) -> None:
        marking = self._marking(keys)
        list.extend(self, keys)
        await marking


class WrittenEntry:
    """What a `writing` block gives. Set `value` to what the key's function would now return."""

    __slots__ = ("value",)
    value: Any


class Marks:
    def __init__(self, settings: Settings, invalidator: Invalidator) -> None:
        self._settings, self._invalidator = settings, invalidator
        self._writes: set[Write] = set()

    def end(self, write: Write) -> None:
        write.open = False
        write.leave()
        with STATE_LOCK:
            self._writes.discard(write)

    async def mark(self, write: Write, eviction: Eviction) -> None:
        """A failure does not stop the write. It is tried again, and the block's end reports it."""
        if not (self._settings.enabled and self._settings.mark_writes and write.open):
            return
        with STATE_LOCK:
            write.keys.update(dict.fromkeys(eviction.keys))
            write.renew_at = write.renew_at or perf_counter() + self._settings.lease / 3
            self._writes.add(write)
        await self._invalidator.add_ids(eviction.ids)
        await self._send(write, eviction.keys, first=True)

    async def renew_due(self) -> None:
        """This also puts back a mark that a plain DEL or a failover took."""
        now = perf_counter()
        with STATE_LOCK:
            due = [(write, [*write.keys]) for write in self._writes if now >= write.renew_at]
        for write, keys in due:
            write.open &= write.lasts is None or write.lasts()
            write.renew_at = now + self._settings.lease / 3
            await self._send(write, keys, first=False)

    async def _send(self, write: Write, keys: Sequence[str], *, first: bool) -> None:
        life_ms = mark_life_ms(self._settings)
        if write.open and not await self._invalidator.mark(keys, write.token, life_ms, first):
            write.renew_at = perf_counter()
        if not write.open:  # its end has overtaken this, or it was abandoned
            await self._invalidator.mark(keys, write.token, 0, False)
            self.end(write)
