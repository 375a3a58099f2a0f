"""A filter's next generation: registered before the scan, filled in pieces, then swapped in.

From its registration on, every add reaches it too. Its key expires unless its builder keeps it,
so it is also the lock against a second build, and a killed build leaves nothing for long.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from cachectl.bloom.bitmap import Bitmap, counted_offsets
from cachectl.bloom.sizing import DEFAULT_ERROR_RATE, capacity_for, require_one_string, shape_for
from cachectl.bloom.store import PIECE_BYTES, FilterStore
from cachectl.errors import CannotFinish
from cachectl.protocol.filters.commands import BITS_PER_CALL, token
from cachectl.protocol.filters.layout import HEADER_BYTES, NO_CAPTURE, Filter, Origin
from cachectl.servers.info import Info
from cachectl.servers.throttle import DEFAULT_MAX_LOAD, Throttle
from cachectl.servers.topology import Node
from cachectl.units import format_size

_TTL_MS = 30_000
_KEEP_EVERY_S = 0.5
_SILENCE_MS = 4000  # after this long another builder may take over
_WAIT_S = 0.1
_ALLOCATOR_ROUNDING = 1.25
_BUFFER_BYTES = 6 * PIECE_BYTES


class NoRoom(CannotFinish):
    def __init__(self, message: str, evicts: bool) -> None:
        option = ", or let Redis evict keys with --allow-eviction" if evicts else ""
        super().__init__(message, f"Raise maxmemory or the error rate{option}.")
        self.evicts = evicts  # whether evicting other keys would make room


@dataclass(frozen=True)
class Capture:
    """What a follower must find in a filter to know that it has seen every change since."""

    id: bytes = NO_CAPTURE
    batches: int = 0


# Holds followers still while a draft is registered.
Handover = Callable[[], AbstractContextManager[Capture]]


@dataclass(frozen=True)
class Publishing:
    max_load: float = DEFAULT_MAX_LOAD
    allow_eviction: bool = False
    ttl_s: float = 0  # of the finished filter; 0 for none
    handover: Handover = lambda: contextlib.nullcontext(Capture())
    waiting: Callable[[], None] = lambda: None  # called while another build holds the name


class Draft:
    def __init__(self, store: FilterStore, planned: Filter, how: Publishing) -> None:
        self._store = store
        self._how = how
        self.filter = replace(planned, generation=secrets.randbits(62) + 1)
        self._token = token(self.filter)

    @contextlib.contextmanager
    def registered(self) -> Iterator[None]:
        store = self._store
        require_one_string(self.filter.shape)
        store.deployment.require_writable()
        # Its own connection, which also stays in step when Ctrl-C cuts a call on the other.
        link, ended = store.node.open_link(), threading.Event()

        def keep() -> None:
            with contextlib.suppress(CannotFinish):  # the builder meets the same fault
                while not ended.wait(_KEEP_EVERY_S):
                    store.step("keep", self._token, _TTL_MS, link=link)
                store.step("abandon", self._token, link=link)

        keeper = threading.Thread(target=keep, daemon=True)
        keeper.start()
        try:
            while not self._begin():
                self._how.waiting()
                time.sleep(_WAIT_S)
            yield
        finally:
            ended.set()
            keeper.join()
            link.close()

    def publish(self, bitmap: Bitmap, rows: int) -> None:
        throttle = Throttle(self._how.max_load, self._store.node.round_trips_s[0])
        for start in range(0, len(bitmap.data), PIECE_BYTES):
            piece = bitmap.data[start : start + PIECE_BYTES]
            if piece.any() and bitmap.shape.counting:
                self._add_counters(start, piece.tobytes(), throttle)
            elif piece.any():
                with throttle.turn():
                    self._step("upload", HEADER_BYTES + start, piece.tobytes())
        self._step("keep", _TTL_MS)
        self._store.enlist()
        self._step("swap", rows, round(self._how.ttl_s * 1000))

    def _add_counters(self, start: int, piece: bytes, throttle: Throttle) -> None:
        """Redis cannot add strings up, and nobody reads a draft: so replace, then add back."""
        with throttle.turn():
            since = counted_offsets(self._step("exchange", HEADER_BYTES + start, piece), start)
        for first in range(0, len(since), BITS_PER_CALL):
            with throttle.turn():
                self._step("raise", *since[first : first + BITS_PER_CALL])

    def _step(self, name: str, *arguments: int | bytes) -> Any:
        if not (reply := self._store.step(name, self._token, *arguments)):
            raise CannotFinish(
                "the new filter was evicted, dropped or invalidated before it was finished",
                "Nothing was replaced. Run the command again.",
            )
        return reply

    def _begin(self) -> bool:
        if not is_vacant(self._store):
            return False
        problem = shortfall(self._store.node, self.filter)
        if problem and not (self._how.allow_eviction and problem.evicts):
            raise problem
        with self._how.handover() as capture:
            self.filter = replace(self.filter, capture=capture.id, batches=capture.batches)
            return bool(
                self._store.step("begin", self.filter.header(), self.filter.tail(), _TTL_MS)
            )


def is_vacant(store: FilterStore) -> bool:
    """Whether no build is under way. It clears away the draft of a builder that fell silent."""
    return bool(store.step("vacate", _TTL_MS - _SILENCE_MS))


def shortfall(node: Node, planned: Filter) -> NoRoom | None:
    """The old filter stays until the swap, so its memory does not count as free."""
    info = Info.parse(node.link.call("INFO", "memory"))
    if info.lacks("used_memory", "maxmemory"):  # then a full server refuses the upload itself
        return None
    used = info.need("used_memory") - info.sum_of_shown("mem_not_counted_for_evict")
    limit, size = info.number("maxmemory"), planned.end_offset
    needed = size * _ALLOCATOR_ROUNDING + min(6 * size, _BUFFER_BYTES)
    if not limit or needed <= limit - used:
        return None
    # A filter that takes most of the memory would be evicted itself.
    evicts = info.text("maxmemory_policy") != "noeviction" and needed < limit / 2
    return NoRoom(
        f"the filter needs {format_size(needed)} of memory, and {node.endpoint} has "
        f"{format_size(max(limit - used, 0))} left under its maxmemory",
        evicts,
    )


def put_bitmap(store: FilterStore, planned: Filter, bitmap: Bitmap, how: Publishing) -> None:
    draft = Draft(store, planned, how)
    with draft.registered():
        draft.publish(bitmap, planned.rows)


def put_values(
    store: FilterStore,
    values: Sequence[int] | Sequence[str],
    *,
    ttl_s: float = 0,
    error_rate: float = DEFAULT_ERROR_RATE,
    capacity: int | None = None,
) -> None:
    """A filter of integers or texts that are at hand, with no database behind it."""
    kinds = "i" if all(isinstance(value, int) for value in values) else "t"
    capacity = capacity or capacity_for(len(values))
    bitmap = Bitmap(shape_for(capacity, error_rate, kinds))
    bitmap.add([str(value).encode() for value in values])
    planned = Filter(bitmap.shape, kinds, capacity, error_rate, Origin(), 0, rows=len(values))
    put_bitmap(store, planned, bitmap, Publishing(ttl_s=ttl_s))
