"""Finds the core that belongs to the calling process and event loop, and makes it if need be.

Each call checks where it is, since nothing announces every change: uWSGI forks without running
Python's hooks, and gevent can patch the threading module after the cache was made.
"""

import asyncio
import random
import threading
import weakref
from asyncio import get_running_loop
from collections.abc import Mapping
from os import getpid

from cachectl.client.core import Core, Shared
from cachectl.client.counters.sums import CounterSpec
from cachectl.client.runtime import STATE_LOCK, Runtime, Tasks, Threads, notice_fork
from cachectl.client.telemetry import Telemetry, summed
from cachectl.client.transport.target import Target
from cachectl.protocol.reports import Stats
from cachectl.protocol.settings import Settings

Loop = asyncio.AbstractEventLoop

# Never collected in a child: closing an asyncio socket would unregister the parent's too.
_PARENT_CORES: list[Core] = []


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

    def here(self) -> Core:
        if self._pid != getpid() or self._lock_type is not threading.Lock:
            self._start_afresh()
        loop = get_running_loop() if self._asynchronous else None
        try:
            return self._by_loop[loop]
        except KeyError:
            return self._add(loop)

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
                self._by_loop = {}
            elif self._lock_type is not threading.Lock and not self._asynchronous:
                for core in self._by_loop.values():
                    core.stop.set()
                self._by_loop = {}
            self._pid, self._lock_type = getpid(), threading.Lock


def _is_open(loop: Loop | None) -> bool:
    return loop is None or not loop.is_closed()
