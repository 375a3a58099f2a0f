"""Keeps our share of a server's time under --max-load."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

DEFAULT_MAX_LOAD = 0.25


class Throttle:
    """Counts all of a call's time beyond the bare round trip as the server's: an upper bound."""

    def __init__(self, max_load: float, round_trip_s: float = 0) -> None:
        self.unlimited = max_load >= 1
        self._max_load = max_load
        self.round_trip_s = round_trip_s
        self._ready_at = 0.0
        self.last_busy_s = 0.0

    def rest(self) -> None:
        """For what earlier calls owe."""
        if not self.unlimited and (rest_s := self._ready_at - time.monotonic()) > 0:
            time.sleep(rest_s)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Rest, then time the call in the block."""
        self.rest()
        started = time.monotonic()
        yield
        took_s = time.monotonic() - started
        # A round trip can be faster than the fastest that was measured.
        self.last_busy_s = max(took_s - self.round_trip_s, took_s / 20)
        self._ready_at = started + self.last_busy_s / self._max_load
