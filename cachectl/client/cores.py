"""Finds the core that belongs to the calling process and event loop, and makes it if need be.

Each call checks where it is, since nothing announces every change: uWSGI forks without running
Python's hooks, and gevent can patch the threading module after the cache was made.
"""

import asyncio
import mmap
import random
import sys
import threading
import weakref
from asyncio import get_running_loop
from collections.abc import Mapping
from datetime import timedelta
from os import getpid
from threading import get_ident
from time import perf_counter
from typing import Any

from cachectl.client.core import Core, Shared
from cachectl.client.counters.sums import CounterSpec
from cachectl.client.reads.loads import LOADS
from cachectl.client.runtime import STATE_LOCK, Runtime, Tasks, Threads, notice_fork
from cachectl.client.telemetry import Telemetry, summed
from cachectl.client.transport.target import Target
from cachectl.client.values.forms import Form, NoRow
from cachectl.protocol.reports import Stats
from cachectl.protocol.settings import LONGEST_S, Settings

Loop = asyncio.AbstractEventLoop
NO_COPY: Any = object()

# Never collected in a child: closing an asyncio socket would unregister the parent's too.
_PARENT_CORES: list[Core] = []


_MADV_WIPEONFORK = 18  # Linux's; Python has no name for it


def _wiped_by_a_fork() -> mmap.mmap | None:
    """Memory that reads as zero in a child. Reading it takes a tenth of the time of `getpid`."""
    page = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)

    def takes(advice: int) -> bool:
        try:
            page.madvise(advice)
        except OSError:
            return False
        return True

    # QEMU takes any advice, even one that does not exist, and follows none.
    if sys.platform != "linux" or takes(-1) or not takes(_MADV_WIPEONFORK):
        return None
    page[0] = 1
    return page


class Cores:
    """One core for all the threads of a process, or one for each of its event loops."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        rng: random.Random | None,
        counters: Mapping[str, CounterSpec],
        *,
        asynchronous: bool,
    ) -> None:
        self.target, self.settings, self._rng = target, settings, rng
        self._asynchronous = asynchronous
        self._shared = Shared(Telemetry(), counters)
        self._by_loop: dict[Loop | None, Core] = {}
        self._pid, self._lock_type = getpid(), threading.Lock
        self._recent: Core | None = None  # of the last call
        # Where there is no such page, each call asks `getpid`.
        self._page = _wiped_by_a_fork()
        self._is_same_process = self._page or b"\0"

    def here(self) -> Core:
        is_a_child = not self._is_same_process[0] and self._pid != getpid()
        if is_a_child or self._lock_type is not threading.Lock:
            self._start_afresh()
        loop = get_running_loop() if self._asynchronous else None
        core = self._recent = self._by_loop.get(loop) or self._add(loop)
        if loop:
            core.loop_thread = get_ident()
        return core

    def recent_or_here(self) -> Core:
        """`here`, without its system calls. A loop's copies are safe in that loop's thread."""
        core = self._recent
        if (
            core
            and self._is_same_process[0]
            and (core.loop_thread is None or core.loop_thread == get_ident())
        ):
            return core
        return self.here()

    def copy_of(self, key: str, form: Form, ttl: Any, tags: tuple[str, ...]) -> Any:
        """The in-process hit, kept clear of coroutines and locks; else `NO_COPY`."""
        core = self.recent_or_here()
        local = core.local
        # The copy is fetched only once every notice that has come is known to be applied.
        if key not in local.copies or LOADS.get() or core.tracing.tracer or core.bus.has_unread():
            return NO_COPY
        try:
            copy = local.copies[key]
            if perf_counter() >= copy.quiet_until:
                return NO_COPY
            if not 0 < (ttl.total_seconds() if type(ttl) is timedelta else ttl) <= LONGEST_S:
                return NO_COPY
            if (tags or copy.tags) and not copy.serves(tags):
                return NO_COPY
            if copy.plain_stamp == form.stamp:
                value = form.decode(copy.payload)
            elif type(value := form.value_of(copy.entry)) is NoRow:
                return NO_COPY
        except Exception:  # a bad argument or payload, which the full read deals with
            return NO_COPY
        copy.family.local_hits += 1
        local.arc.hits.append(key)
        return value

    def of_this_process(self) -> dict[Loop | None, Core]:
        self._start_afresh()
        return dict(self._by_loop)

    @property
    def shared(self) -> Shared:
        self._start_afresh()
        return self._shared

    def new_runtime(self) -> Runtime:
        return Tasks() if self._asynchronous else Threads()

    async def close(self) -> None:
        """The cores of other loops end with their loops."""
        core = self.here()
        await core.finish_counters(last=False)  # while a flush can still use the cache
        with STATE_LOCK:  # calls that come from now on open it again
            self._by_loop = {at: each for at, each in self._by_loop.items() if each is not core}
        await core.close()

    def stats(self) -> Stats:
        cores = [core for loop, core in self.of_this_process().items() if _is_open(loop)]
        telemetry = self._shared.telemetry
        with STATE_LOCK:
            families = dict(telemetry.families)
        return Stats(
            total=summed([*families.values()]),
            families={pattern: summed([family]) for pattern, family in sorted(families.items())},
            breaker_open=any(core.router.breaker_open for core in cores),
            bus_connected=bool(cores) and all(core.bus.connected for core in cores),
            pending_invalidations=len(self._shared.pending),
            local_entries=sum(len(core.local.copies) for core in cores),
            local_bytes=sum(core.local.arc.bytes for core in cores),
            setup_fault=str(fault) if (fault := telemetry.setup_fault()) else None,
            tracking=bool(cores) and all(core.tracker.active for core in cores),
        )

    def _add(self, loop: Loop | None) -> Core:
        # Weakly, so that the background threads do not keep a dropped cache alive.
        stats = weakref.WeakMethod(self.stats)
        runtime, rng = self.new_runtime(), self._rng or random.Random()
        with STATE_LOCK:
            if loop in self._by_loop:
                return self._by_loop[loop]
            core = Core(self.target, self.settings, runtime, rng, self._shared, stats)
            kept = {at: each for at, each in self._by_loop.items() if _is_open(at)}
            self._by_loop = kept | {loop: core}
        if not self._asynchronous:
            weakref.finalize(self, core.stop.set).atexit = False
        return core

    def _start_afresh(self) -> None:
        """After a fork or a patch: leave the connections, copies and locks to their maker."""
        notice_fork()
        with STATE_LOCK:
            if self._pid != getpid():
                _PARENT_CORES.extend(self._by_loop.values())
                self._shared = self._shared.for_a_child()
                self._by_loop, self._recent = {}, None
            elif self._lock_type is not threading.Lock and not self._asynchronous:
                for core in self._by_loop.values():
                    core.stop.set()
                self._by_loop = {}
            self._pid, self._lock_type = getpid(), threading.Lock
            if self._page:
                self._page[0] = 1


def _is_open(loop: Loop | None) -> bool:
    return loop is None or not loop.is_closed()
