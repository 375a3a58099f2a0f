"""What differs between threads and asyncio.

The core is written once, as coroutines. Under `Threads` nothing that they await ever suspends,
so `run_blocking` takes one to its end in a single step, with no event loop.
"""

import asyncio
import contextvars
import encodings.idna  # noqa: F401 (the first connection would import it; see `Threads.spawn`)
import inspect
import os
import queue
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from cachectl.errors import CacheUsageError, LoadFailed, LoadTimeout

T = TypeVar("T")
Job = Coroutine[Any, Any, None]

# Guards all shared state, and is never held across I/O.
STATE_LOCK = threading.RLock()
_lock_pid = os.getpid()
_fork_gates: dict[int, threading.Lock] = {}


def notice_fork() -> None:
    """Before a process first takes `STATE_LOCK`, which a thread of its parent may have held."""
    global _lock_pid
    pid = os.getpid()
    if pid != _lock_pid:
        with _fork_gates.setdefault(pid, threading.Lock()):
            if pid != _lock_pid:
                STATE_LOCK._at_fork_reinit()  # type: ignore[attr-defined]
                _lock_pid = pid


def may_keep_threads() -> bool:
    """Not in uWSGI's master, which forks without the GIL.

    A worker that is forked while another thread holds it waits for it for ever.
    """
    master_pid = getattr(sys.modules.get("uwsgi"), "masterpid", None)
    return master_pid is None or master_pid() != os.getpid()


class Signal(Protocol):
    """Set once, and stays set."""

    is_set: bool

    def set(self) -> None: ...
    async def wait(self, timeout_s: float) -> bool: ...


class Slots(Protocol):
    """A semaphore."""

    async def take(self, timeout_s: float) -> bool: ...
    def give(self) -> None: ...


class Runtime(Protocol):
    asynchronous: bool

    def signal(self) -> Signal: ...
    def slots(self, count: int) -> Slots: ...

    def spawn(self, job: Job) -> None:
        """Run in the background, with a copy of the caller's context variables."""

    async def shield(self, job: Job) -> None:
        """Start work that the caller's cancellation must not stop."""

    async def attend(self, job: Job, limit_s: float) -> None:
        """Do work that must end with its caller, or at the caller's deadline."""

    async def call(self, loader: Callable[[], Any], limit_s: float) -> Any: ...


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        if str(error) != "coroutine raised StopIteration" or not error.__cause__:
            raise
        own = error.__cause__  # a loader's, which Python replaced on its way through the core
    else:
        raise AssertionError("the core suspended outside asyncio")
    raise own


class _ThreadSignal:
    """Waiters pass a lock along. That is far cheaper to build than a threading.Event."""

    __slots__ = ("_gate", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        with STATE_LOCK:
            if not self.is_set:
                self.is_set = True
                self._gate.release()

    async def wait(self, timeout_s: float) -> bool:
        if not self.is_set and self._gate.acquire(timeout=max(timeout_s, 0)):
            self._gate.release()
        return self.is_set


class _ThreadSlots:
    def __init__(self, count: int) -> None:
        self._unused = count
        self._returned: queue.SimpleQueue[None] = queue.SimpleQueue()

    async def take(self, timeout_s: float) -> bool:
        if self._unused:
            with STATE_LOCK:
                if self._unused:
                    self._unused -= 1
                    return True
        try:
            self._returned.get(True, timeout_s if timeout_s > 0 else 0)
        except queue.Empty:
            return False
        return True

    def give(self) -> None:
        self._returned.put(None)


class Threads:
    asynchronous = False

    def signal(self) -> Signal:
        return _ThreadSignal()

    def slots(self, count: int) -> Slots:
        return _ThreadSlots(count)

    def spawn(self, job: Job) -> None:
        """The job must import nothing: a child that is forked meanwhile would wait for ever."""
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(run_blocking, job), name="cachectl", daemon=True).start()

    async def shield(self, job: Job) -> None:
        # The loader stays in its caller's thread, with that thread's connection and transaction.
        await job

    async def attend(self, job: Job, limit_s: float) -> None:
        await job

    async def call(self, loader: Callable[[], Any], limit_s: float) -> Any:
        value = loader()
        if inspect.iscoroutine(value):
            value.close()
            raise CacheUsageError("the loader is asynchronous", "Use AsyncCache.")
        return value


async def _within(timeout_s: float, wait: Callable[[], Coroutine[Any, Any, object]]) -> bool:
    try:
        async with asyncio.timeout(timeout_s):
            await wait()
    except TimeoutError:
        return False
    return True


class _TaskSignal:
    """Builds its event only if someone waits, which for most flights nobody does."""

    is_set = False
    _event: asyncio.Event | None = None

    def set(self) -> None:
        self.is_set = True
        if self._event:
            self._event.set()

    async def wait(self, timeout_s: float) -> bool:
        if not self.is_set:
            self._event = self._event or asyncio.Event()
            await _within(timeout_s, self._event.wait)
        return self.is_set


class _TaskSlots:
    def __init__(self, count: int) -> None:
        self._semaphore = asyncio.Semaphore(count)

    async def take(self, timeout_s: float) -> bool:
        if self._semaphore.locked():
            return await _within(timeout_s, self._semaphore.acquire)
        return await self._semaphore.acquire()

    def give(self) -> None:
        self._semaphore.release()


class Tasks:
    asynchronous = True

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    def signal(self) -> Signal:
        return _TaskSignal()

    def slots(self, count: int) -> Slots:
        return _TaskSlots(count)

    def spawn(self, job: Job) -> None:
        task = asyncio.create_task(job, name="cachectl")
        self._running.add(task)
        task.add_done_callback(self._running.discard)

    async def shield(self, job: Job) -> None:
        self.spawn(job)

    async def attend(self, job: Job, limit_s: float) -> None:
        await _within(limit_s, lambda: job)

    async def call(self, loader: Callable[[], Any], limit_s: float) -> Any:
        try:
            async with asyncio.timeout(limit_s) as limit:
                value = loader()
                return await value if inspect.isawaitable(value) else value
        except TimeoutError:
            if limit.expired():
                raise LoadTimeout("the loader ran out of time and was cancelled") from None
            raise
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task not in self._running or task.cancelling():
                raise
            # The loader's own doing, in a task of ours. Its caller was not cancelled.
            raise LoadFailed("the loader awaited something that was cancelled") from error
