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


def _add(sums: Callable[[], Sums], key: str, amount: int) -> None:
    # The second time, a cache that has just closed has opened again.
    if not (sums().add(key, amount) or sums().add(key, amount)):
        raise CacheUsageError("the counter is closed, since the program is ending")


async def _flush(sums: Sums, patience_s: float) -> None:
    if not await sums.flush(patience_s):
        raise LoadTimeout(f"another flush of the counter '{sums.spec.name}' did not end in time")


class Counter:
    def __init__(self, sums: Callable[[], Sums], patience_s: float) -> None:
        self._sums, self._patience_s = sums, patience_s

    def add(self, key: str, amount: int = 1) -> None:
        """It asks Redis nothing."""
        _add(self._sums, _checked(key, amount), amount)

    def flush(self) -> None:
        """Hand over all that this process has added, now. Raises what the flush function does."""
        run_blocking(_flush(self._sums(), self._patience_s))


class _Done:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


class AsyncCounter:
    def __init__(
        self,
        sums: Callable[[], Sums],
        patience_s: float,
        call_on_loop: Callable[[Callable[[], None]], None],
    ) -> None:
        self._sums, self._patience_s, self._call_on_loop = sums, patience_s, call_on_loop

    def add(self, key: str, amount: int = 1) -> Awaitable[None]:
        """Awaiting it is optional, and any thread may call it."""
        self._call_on_loop(partial(_add, self._sums, _checked(key, amount), amount))
        return _Done()

    async def flush(self) -> None:
        await _flush(self._sums(), self._patience_s)
