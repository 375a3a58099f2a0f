"""Lets one test drive either cache from threads, and holds loaders at a gate."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

from cachectl.client import AsyncCache
from cachectl.protocol.entries import parse

PATIENCE_S = 60
# So that a busy machine is not taken for an outage.
CALM = {"redis_timeout": 20, "load_timeout": PATIENCE_S}


@dataclass
class Address:
    city: str


@dataclass
class User:
    id: int
    name: str
    addresses: list[Address]


class OnALoop:
    """An AsyncCache with Cache's interface. Loaders run in threads, so they may block."""

    def __init__(self, server, **settings):
        self.inner = AsyncCache(server, **settings)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.stats = self.inner.stats

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(PATIENCE_S)

    @staticmethod
    def _awaitable(function):
        if not callable(function):
            return function

        async def call(*args):
            return await asyncio.to_thread(function, *args)

        call.__annotations__ = getattr(function, "__annotations__", {})
        return call

    def get_or_load(self, key, loader, ttl, **options):
        return self._run(self.inner.get_or_load(key, self._awaitable(loader), ttl, **options))

    def get_or_load_many(self, keys, loader, ttl, **options):
        return self._run(self.inner.get_or_load_many(keys, self._awaitable(loader), ttl, **options))

    def invalidate(self, *keys, **options):
        return self._run(self.inner.invalidate(*keys, **options))

    def invalidate_tags(self, *tags):
        return self._run(self.inner.invalidate_tags(*tags))

    def counter(self, name, flush, every):
        inner = self.inner.counter(name, self._awaitable(flush), every)

        async def add(*arguments):
            await inner.add(*arguments)

        return SimpleNamespace(
            add=lambda *arguments: self._run(add(*arguments)),
            flush=lambda: self._run(inner.flush()),
        )

    def invalidating(self, *keys, **options):
        return self._entered(self.inner.invalidating(*keys, **options))

    def writing(self, key, ttl, **options):
        return self._entered(self.inner.writing(key, ttl, **options))

    @contextlib.contextmanager
    def _entered(self, manager):
        evicted = self._run(manager.__aenter__())
        try:
            yield evicted
        except Exception as error:
            self._run(manager.__aexit__(type(error), error, error.__traceback__))
            raise
        self._run(manager.__aexit__(None, None, None))

    def close(self):
        if not self._loop.is_closed():
            self._run(self.inner.close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()


class Origin:
    """A database row. While held, a load has read the row but does not return."""

    def __init__(self, value="old", held=False):
        self.value = value
        self.loads = 0
        self.entered = threading.Event()
        self._open = threading.Event()
        self._lock = threading.Lock()
        if not held:
            self._open.set()

    def __call__(self):
        with self._lock:
            self.loads += 1
        value = self.value
        self.entered.set()
        assert self._open.wait(PATIENCE_S)
        if isinstance(value, Exception):
            raise value
        return value

    def hold(self):
        self.entered.clear()
        self._open.clear()

    def await_load(self):
        assert self.entered.wait(PATIENCE_S)

    def release(self):
        self._open.set()


def never(*_):
    raise AssertionError("the loader must not run")


def start(function, *args, **kwargs):
    """Call in a new thread. The result is a future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def stored(client, key):
    raw = client.get(key)
    return raw and parse(raw, client.pttl(key))


def lease_of(client, key):
    entry = stored(client, key)
    return entry and entry.lock


def calls(client, command):
    return client.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]
