"""One way to call a `Cache` or an `AsyncCache` from a worker's event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from cachectl.client import AsyncCache, Cache


class Caller:
    """A blocking cache is called from threads, as its application would call it."""

    def __init__(self, cache: Cache | AsyncCache, threads: int) -> None:
        self.cache = cache
        self._threads = ThreadPoolExecutor(threads) if isinstance(cache, Cache) else None

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        bound = partial(getattr(self.cache, method), *arguments, **options)
        if self._threads is None:
            return await bound()
        return await asyncio.get_running_loop().run_in_executor(self._threads, bound)

    def loader(self, load: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
        if self._threads is None:
            return load
        loop = asyncio.get_running_loop()

        async def run(*arguments: Any) -> Any:
            return await load(*arguments)

        return lambda *arguments: asyncio.run_coroutine_threadsafe(run(*arguments), loop).result()

    async def close(self) -> None:
        if isinstance(self.cache, AsyncCache):
            await self.cache.close()
        elif self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
            await asyncio.to_thread(self.cache.close)
