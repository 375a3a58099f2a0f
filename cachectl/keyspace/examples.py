"""A few keys of each family slot, drawn evenly, that stay even when slots merge."""

from bisect import bisect_left
from collections.abc import Callable
from operator import itemgetter
from typing import Generic, TypeVar

import numpy as np

from cachectl.keyspace.forecast import Integers

T = TypeVar("T")
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and give the same report each time


class Examples(Generic[T]):
    """Each key draws a number, and a slot keeps the `most` that drew the lowest."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._kept: dict[int, list[tuple[float, T]]] = {}
        self._bars = np.ones(0)  # by slot: every key that drew less than this is kept
        self._drawn = 0

    def add(self, slots: Integers, rows: Integers, example: Callable[[int], T]) -> None:
        """Offer these `rows` of `slots`."""
        self._reserve(int(slots.max(initial=-1)) + 1)
        draws = np.arange(self._drawn, self._drawn + len(rows)) * _GOLDEN % 1
        self._drawn += len(rows)
        lucky = np.flatnonzero(draws < self._bars[slots[rows]])
        lucky = lucky[np.lexsort((draws[lucky], slots[rows[lucky]]))]
        owners, starts = np.unique(slots[rows[lucky]], return_index=True)
        for slot, places in zip(owners.tolist(), np.split(lucky, starts[1:]), strict=False):
            best = places[: self.most + 1]
            drawn = zip(draws[best].tolist(), map(example, rows[best].tolist()), strict=True)
            self._keep(slot, [*self._kept.get(slot, ()), *drawn])

    def _reserve(self, slots: int) -> None:
        self._bars = np.pad(self._bars, (0, max(slots - len(self._bars), 0)), constant_values=1)

    def _keep(self, slot: int, drawn: list[tuple[float, T]]) -> None:
        drawn.sort(key=itemgetter(0))
        if len(drawn) > self.most:
            self._bars[slot] = min(self._bars[slot], drawn[self.most][0])
        under = bisect_left(drawn, float(self._bars[slot]), key=itemgetter(0))
        self._kept[slot] = drawn[: min(under, self.most)]

    def move(self, moves: Integers) -> None:
        self._reserve(len(moves))
        old_bars, self._bars = self._bars, np.ones(moves.max(initial=-1) + 1)
        np.minimum.at(self._bars, moves, old_bars[: len(moves)])
        merged: dict[int, list[tuple[float, T]]] = {}
        for slot, drawn in self._kept.items():
            merged.setdefault(int(moves[slot]), []).extend(drawn)
        self._kept = {}
        for slot, drawn in merged.items():
            self._keep(slot, drawn)

    def of(self, slot: int) -> tuple[T, ...]:
        return tuple(example for _, example in self._kept.get(slot, ()))
