"""Write-behind counters: sums in Redis, and then one batch for one flusher."""

import contextlib
import itertools
import logging
import math
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

from cachectl.client.databases.django import has_open_transaction, leaving_no_connection
from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.telemetry import Telemetry, describe
from cachectl.client.transport.pool import Lane
from cachectl.client.transport.router import Router
from cachectl.client.transport.script import Script
from cachectl.errors import CacheUsageError, RedisUnavailable
from cachectl.protocol import names
from cachectl.protocol.settings import Settings

log = logging.getLogger("cachectl.client")

Flush = Callable[[str, dict[str, int]], Any]

_CHUNK = 500
_SCRIPT = Script(names.script("cachectl.client.counters", "counters.lua", CHUNK=_CHUNK), keys=4)
_MOST_KEYS = 1_000_000  # that wait in a process for Redis
_BUSY_POLL_S = 0.05
_ID_FIELD = b"\0id"  # of a batch; no key holds a NUL


@dataclass(frozen=True)
class CounterSpec:
    name: str
    flush: Flush
    every_s: float
    buffered: bool

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w.:-]{1,100}", self.name):
            raise CacheUsageError("a counter's name takes up to 100 letters, digits and _ . : -")
        if not callable(self.flush):
            raise CacheUsageError("flush= takes a function of a batch's id and its totals")


class Sums:
    """One counter in one process."""

    def __init__(
        self,
        spec: CounterSpec,
        settings: Settings,
        runtime: Runtime,
        router: Router,
        telemetry: Telemetry,
    ) -> None:
        self.spec = spec
        self._settings, self._runtime = settings, runtime
        self._router, self._telemetry = router, telemetry
        self._keys = names.counter_keys(settings.prefix + spec.name)
        self._totals: dict[str, int] = {}
        self._unconfirmed: tuple[str, list[Any]] | None = None  # a push: its id and its words
        self._last_push = ""
        self._own_batch: tuple[str, dict[str, int]] | None = None  # while the cache is turned off
        self._finished = self._sealed = False
        self._pushing, self._flushing = runtime.slots(1), runtime.slots(1)
        self._holding: str | None = None
        self._flush_at = perf_counter() + spec.every_s
        self._lock_ms = math.ceil(settings.lease * 1000)

    def add(self, key: str, amount: int) -> bool:
        """False once its cache has closed."""
        with STATE_LOCK:
            totals = self._totals
            if self._sealed:
                return False
            if key not in totals and len(totals) >= _MOST_KEYS:
                raise RedisUnavailable(
                    f"{_MOST_KEYS:,} keys of the counter '{self.spec.name}' are already waiting to "
                    "be sent to Redis"
                )
            totals[key] = totals.get(key, 0) + amount
        return True

    async def send(self) -> None:
        """What Redis does not take waits in the process, and goes with a later add or tick."""
        if self._settings.enabled:
            try:
                await self._push()
            except RedisUnavailable as error:
                self._telemetry.warn(str(error))
        elif not self.spec.buffered and await self._flushing.take(0):
            await self._flush_behind()

    async def tick(self, *, flushes: bool) -> None:
        if token := self._holding:
            with contextlib.suppress(RedisUnavailable):  # the flush itself will report it
                await self._run("hold", token, self._lock_ms)
        if self._settings.enabled:
            await self.send()
        if flushes and perf_counter() >= self._flush_at and await self._flushing.take(0):
            self._flush_at = perf_counter() + self.spec.every_s
            self._runtime.spawn(leaving_no_connection(self._flush_behind(), self._runtime))

    async def _flush_behind(self) -> None:
        try:
            await self._flush_batch(early=False)
        except Exception as error:
            self._warn(error)
        finally:
            self._flushing.give()

    def _warn(self, error: Exception) -> None:
        # Only its type: a database's message can quote a row.
        problem = f"A flush of the counter '{self.spec.name}' failed with {type(error).__name__}"
        self._telemetry.warn(f"{problem}; its batch is kept", logging.ERROR)

    async def flush(self, patience_s: float) -> bool:
        """All that was added so far: a batch left from before, then the rest. Whether it could."""
        deadline = perf_counter() + patience_s
        if self._settings.enabled:
            await self._push()
        if has_open_transaction():
            raise CacheUsageError(
                "a counter cannot be flushed inside a transaction, since a rollback would lose the "
                "counts"
            )
        if not await self._flushing.take(self._settings.load_timeout):
            return False
        try:
            for _ in range(2):
                while not await self._flush_batch(early=True):
                    if perf_counter() >= deadline:
                        return False
                    await self._runtime.signal().wait(_BUSY_POLL_S)
        finally:
            self._flushing.give()
        return True

    async def finish(self, *, last: bool) -> None:
        """What another process is flushing meanwhile stays in Redis for the next flush."""
        with STATE_LOCK:
            again = self._finished and (self._sealed or not self._totals)
            self._finished, self._sealed = True, last or self._sealed
        if again:
            return
        try:
            await self.flush(self._settings.lease)
            if self._last_push:
                await self._router.execute([(b"ZREM", self._keys[3], self._last_push)])
        except Exception as error:
            if self._totals or self._unconfirmed:
                log.error(
                    "The cache closed with adds to the counter '%s' that never reached Redis",
                    self.spec.name,
                )
            else:
                self._warn(error)

    async def _push(self) -> None:
        if not await self._pushing.take(self._settings.load_timeout):
            return
        try:
            # Only what there is now, or steady adds would keep it here.
            for _ in range(math.ceil(len(self._totals) / _CHUNK) + bool(self._unconfirmed)):
                if self._unconfirmed is None:
                    with STATE_LOCK:
                        keys = list(itertools.islice(self._totals, _CHUNK))
                        words = [word for key in keys for word in (key, self._totals.pop(key))]
                    self._unconfirmed = uuid.uuid4().hex, words
                push, words = self._unconfirmed
                await self._run("push", push, self._last_push, *words)
                self._unconfirmed, self._last_push = None, push
        finally:
            self._pushing.give()

    async def _flush_batch(self, *, early: bool) -> bool:
        """False if another process has the batch."""
        if not self._settings.enabled:
            await self._flush_without_redis()
            return True
        token, every_ms = uuid.uuid4().hex, round(self.spec.every_s * 900)  # ticks come unevenly
        taken = await self._run(
            "take", token, self._lock_ms, str(uuid.uuid4()), every_ms, int(early)
        )
        if taken is None or taken == b"busy":
            return taken is None
        self._holding = token
        last: tuple[str, str, Any] = ("hold", token, 0)
        try:
            fields, cursor = dict[bytes, bytes](), None
            while cursor != b"0":
                if not (reply := await self._run("read", token, taken, cursor or 0)):
                    return False
                cursor, words = reply
                fields.update(zip(words[::2], words[1::2], strict=True))
            totals = {key.decode(): int(n) for key, n in fields.items() if key != _ID_FIELD}
            call = partial(self.spec.flush, taken.decode(), totals)
            await self._runtime.call(call, max(self._settings.load_timeout, self.spec.every_s))
            last = ("done", token, taken)
        finally:
            self._holding = None
            await self._run(*last)
        return True

    async def _flush_without_redis(self) -> None:
        with STATE_LOCK:
            if self._own_batch is None and self._totals:
                self._own_batch, self._totals = (str(uuid.uuid4()), self._totals), {}
        if self._own_batch:
            call = partial(self.spec.flush, self._own_batch[0], dict(self._own_batch[1]))
            await self._runtime.call(call, max(self._settings.load_timeout, self.spec.every_s))
            self._own_batch = None

    async def _run(self, step: str, *arguments: Any) -> Any:
        lane: Lane = "renewal" if step == "hold" else "normal"
        (reply,) = await _SCRIPT.run(
            self._router, [(*self._keys, names.step(step), *arguments)], lane
        )
        if isinstance(reply, Exception):
            raise RedisUnavailable(f"The counter '{self.spec.name}' waits: {describe(reply)}")
        return reply
