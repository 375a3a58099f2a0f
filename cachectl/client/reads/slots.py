"""Caps the loads that one function has under way in the process."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cachectl.client.runtime import STATE_LOCK, Runtime, Slots
from cachectl.client.storage.local import Flight
from cachectl.protocol.settings import Settings

_LOADS_OF_ONE_KEY = 4


@dataclass
class _Share:
    slots: Slots
    callers: int = 0  # that hold a slot or wait for one


def function_of(loader: Any, flight: Flight) -> Hashable:
    """By its code, since a lambda is made anew for each call."""
    while isinstance(loader, functools.partial):
        loader = loader.func
    code: object = getattr(loader, "__code__", type(loader))
    return code, flight.spec.form.author, flight.family


class LoadSlots:
    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._cap, self._runtime = settings.max_loads, runtime
        self._shares: dict[Hashable, _Share] = {}
        self._running: Counter[str] = Counter()  # by key
        few = max(min(_LOADS_OF_ONE_KEY, self._cap // 2), 1)
        self._most_of_one_key = few if self._cap and settings.singleflight else math.inf

    async def take(self, function: Hashable, timeout_s: float) -> bool:
        if not self._cap:
            return True
        with STATE_LOCK:
            if function not in self._shares:
                self._shares[function] = _Share(self._runtime.slots(self._cap))
            share = self._shares[function]
            share.callers += 1
        taken = False
        try:
            taken = await share.slots.take(timeout_s)
        finally:
            if not taken:
                self._leave(function)
        return taken

    def give(self, function: Hashable) -> None:
        if self._cap:
            self._shares[function].slots.give()
            self._leave(function)

    def are_taken(self, function: Hashable, key: str) -> bool:
        share = self._shares.get(function)
        return (share is not None and share.callers >= self._cap) or self.has_its_most(key)

    def has_its_most(self, key: str) -> bool:
        """Each eviction of a key whose loader hangs would otherwise take one more slot."""
        return self._running[key] >= self._most_of_one_key

    @contextlib.contextmanager
    def running(self, keys: Sequence[str]) -> Iterator[None]:
        with STATE_LOCK:
            self._running.update(keys)
        try:
            yield
        finally:
            with STATE_LOCK:
                for key in keys:
                    self._running[key] -= 1
                    if not self._running[key]:
                        del self._running[key]

    def _leave(self, function: Hashable) -> None:
        with STATE_LOCK:
            share = self._shares[function]
            share.callers -= 1
            if not share.callers:
                del self._shares[function]
