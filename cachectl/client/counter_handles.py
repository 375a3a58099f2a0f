"""What `cache.counter` returns. The sums belong to the cache's core, which a fork replaces."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any

from cachectl.client.counters import Sums
from cachectl.client.keys import checked_key
from cachectl.client.runtime import run_blocking
from cachectl.errors import LoadTimeout


async def _flush(sums: Sums, patience_s: float) -> None:
    if not await sums.flush(patience_s):
        raise LoadTimeout(f"another flush of the counter '{sums.spec.name}' did not end in time")


class Counter:
    def __init__(self, sums: Callable[[], Sums], patience_s: float) -> None:
        self._sums, self._patience_s = sums, patience_s

    def add(self, key: str, amount: int = 1) -> None:
        """It asks Redis nothing."""
        self._sums().add(checked_key(key), amount)

    def flush(self) -> None:
        """Hand over all that this process has added, now. Raises what the flush function does."""
        run_blocking(_flush(self._sums(), self._patience_s))


class _Done:
    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


class AsyncCounter:
    def __init__(self, sums: Callable[[], Sums], patience_s: float) -> None:
        self._sums, self._patience_s = sums, patience_s

    def add(self, key: str, amount: int = 1) -> Awaitable[None]:
        """It is done at once, so awaiting it is optional."""
        self._sums().add(checked_key(key), amount)
        return _Done()

    async def flush(self) -> None:
        await _flush(self._sums(), self._patience_s)
