"""Chooses each key's new deadline, so that choosing again changes nothing.

A key's name gives it a lattice of instants, a power of two milliseconds apart, with 32 to 64 of
them in its window. The key moves to one of those, and a key that is on its lattice stays. As time
passes a window can shrink, but a finer lattice contains the coarser one. A move can at most double
the window, so "on its lattice" is judged at half the spacing.
"""

from dataclasses import dataclass
from itertools import repeat
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from cachectl.keyspace.forecast import Integers
from cachectl.protocol.settings import bell
from cachectl.units import format_duration

Direction = Literal["later", "earlier", "both"]
Hashes = NDArray[np.uint64]

DEFAULT_SHARE = 0.15
NARROWEST_MS = 128
_LEAST_POINTS = 32
_DRAWS = 1 << 24
_GRID = np.linspace(0, 1, 1001)
_BELL = np.array([bell(draw) for draw in _GRID.tolist()])
_KEEP_MS, _KEEP_SHARE = 10_000, 0.1  # of its TTL, for a key that moves earlier


@dataclass(frozen=True)
class Spread:
    """The window is `seconds`, or else `share` of each key's remaining TTL."""

    direction: Direction = "later"
    share: float = DEFAULT_SHARE
    seconds: float | None = None
    max_rate: float | None = None  # what `seconds` was chosen for
    gaussian: bool = False

    def hashes(self, names: list[bytes]) -> Hashes:
        """Another request gets another lattice, so that a wider window spreads keys anew."""
        window = ("rate", self.max_rate) if self.max_rate else (self.seconds, self.share)
        seed = xxh3_64_intdigest(
            repr((self.direction, *window, *(["gaussian"] if self.gaussian else []))).encode()
        )
        return np.fromiter(map(xxh3_64_intdigest, names, repeat(seed)), np.uint64, len(names))

    def window_ms(self, ttl_ms: Integers) -> tuple[Integers, Integers]:
        """How far back from its deadline each key's window starts, and its width."""
        full = (
            ttl_ms * self.share
            if self.seconds is None
            else np.full(len(ttl_ms), self.seconds * 1e3)
        )
        back = full * {"later": 0, "both": 0.5, "earlier": 1}[self.direction]
        room = np.maximum(ttl_ms - np.maximum(_KEEP_MS, ttl_ms * _KEEP_SHARE), 0)
        allowed = np.minimum(back, room)
        return allowed.astype(np.int64), (full - back + allowed).astype(np.int64)

    def targets(self, hashes: Hashes, deadlines_ms: Integers, now_ms: int) -> Integers:
        back, width = self.window_ms(deadlines_ms - now_ms)
        usable = width >= NARROWEST_MS
        points_apart = np.maximum(width, NARROWEST_MS) // _LEAST_POINTS
        spacing = np.int64(1) << np.frexp(points_apart)[1].astype(np.int64) - 1
        settled_at = spacing // 2
        if self.seconds and self.direction == "later" and not (self.max_rate or self.gaussian):
            # This window never changes, so one instant in it will do, and hardly a key is on it.
            spacing = settled_at = np.maximum(width, 1)
        phase = (hashes & np.uint64((1 << 40) - 1)).astype(np.int64)
        start = deadlines_ms - back
        first = (phase - start) % spacing
        points = (width - first) // spacing + 1
        draws = (hashes >> np.uint64(40)).astype(np.int64)
        if self.gaussian:
            bent = np.interp(draws / _DRAWS, _GRID, _BELL) * _DRAWS
            draws = np.minimum(bent.astype(np.int64), _DRAWS - 1)
        chosen = draws * points // _DRAWS
        settled = (phase - deadlines_ms) % settled_at == 0
        return np.where(settled | ~usable, deadlines_ms, start + first + chosen * spacing)

    def __str__(self) -> str:
        part = 0.5 if self.direction == "both" else 1
        if self.seconds is None:
            amount = f"{self.share * part * 100:g}% of its remaining TTL"
        else:
            amount = format_duration(self.seconds * part)
        return f"{self.direction.replace('both', 'earlier or later')} by up to {amount}" + (
            ", most of them near the middle" if self.gaussian else ""
        )
