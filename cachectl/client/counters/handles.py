"""What `cache.counter` returns. The sums belong to the cache's core, which a fork replaces."""

from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

from cachectl.client.counters.sums import Sums
from cachectl.client.keys.given import checked_key
from cachectl.client.runtime import run_blocking
from cachectl.errors import CacheUsageError, LoadTimeout


def _checked(key: str, amount: int) -> str:
    if type(amount) is not int or not -(2**40) <= amount <= 2**40:
        raise CacheUsageError("an amount must be an int of at most 2**40")
    if "\0" in (key := checked_key(key)):
        raise CacheUsageError("a counter's key must not hold a NUL, which Postgres cannot store")
    return key


def _add(find_sums: Callable[[], Sums], key: str, amount: int) -> Sums:
    for _ in range(2):  # the second time, a cache that has just closed has opened again
        sums = find_sums()
        if sums.add(key, amount):
            return sums
    raise CacheUsageError("the counter is closed, since the program is ending")


async def _flush(sums: Sums, patience_s: float) -> None:
    if not await sums.flush(patience_s):
        raise LoadTimeout(f"another flush of the counter '{sums.spec.name}' did not end in time")


class Counter:
    def __init__(self, sums: Callable[[], Sums], patience_s: float) -> None:
        self._sums, self._patience_s = sums, patience_s

    def add(self, key: str, amount: int = 1) -> None:
        """The amount is in Redis when this returns, unless the counter is buffered."""
        sums = _add(self._sums, _checked(key, amount), amount)
        if not sums.spec.buffered:
            run_blocking(sums.send())

    def flush(self) -> None:
        """Hand over all that this process has added, now. Raises what the flush function does."""
        run_blocking(_flush(self._sums(), self._patience_s))


class _Sending:
    """Unlike a coroutine, it need not be awaited."""

    def __init__(self, find_sums: Callable[[], Sums]) -> None:
        self._find_sums = find_sums

    def __await__(self) -> Generator[Any, None, None]:
        sums = self._find_sums()
        if not sums.spec.buffered:
            yield from sums.send().__await__()


class AsyncCounter:
    def __init__(
        self,
        sums: Callable[[], Sums],
        patience_s: float,
        call_on_loop: Callable[[Callable[[], object]], None],
    ) -> None:
        self._sums, self._patience_s, self._call_on_loop = sums, patience_s, call_on_loop

    def add(self, key: str, amount: int = 1) -> Awaitable[None]:
        """Await it to have the amount in Redis. Otherwise it is buffered, in any thread."""
        self._call_on_loop(partial(_add, self._sums, _checked(key, amount), amount))
        return _Sending(self._sums)

    async def flush(self) -> None:
        await _flush(self._sums(), self._patience_s)
