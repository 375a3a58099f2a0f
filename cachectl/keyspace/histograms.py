"""Tables with a row for each family slot, whose rows can be merged when families are."""

import numpy as np
from numpy.typing import NDArray

from cachectl.keyspace.forecast import Integers
from cachectl.keyspace.summary import Percentiles

_STEP = np.log(1.05)  # a percentile is within 2.5% of the truth, or 0.03 s
_BUCKETS = 400  # reach nine years


class SlotSums:
    def __init__(self, columns: int) -> None:
        self.table: Integers = np.zeros((0, columns), np.int64)

    def reserve(self, slots: int) -> None:
        if slots > len(self.table):
            self.table = np.pad(self.table, ((0, slots - len(self.table)), (0, 0)))

    def add(self, slots: Integers, columns: Integers | int, amounts: Integers | int) -> None:
        np.add.at(self.table.reshape(-1), slots * self.table.shape[1] + columns, amounts)

    def move(self, moves: Integers) -> None:
        """Merge each row into the one that `moves` gives for it."""
        old = self.table
        self.table = np.zeros((moves.max(initial=-1) + 1, old.shape[1]), np.int64)
        for row, target in zip(old, moves.tolist(), strict=False):
            self.table[target] += row


class SlotHistogram:
    """Durations in seconds, on a logarithmic scale, with exact extremes."""

    def __init__(self) -> None:
        self._counts = SlotSums(_BUCKETS)
        self._extremes = np.empty((0, 2))  # the least, and the greatest negated

    def reserve(self, slots: int) -> None:
        self._counts.reserve(slots)
        extra = max(slots - len(self._extremes), 0)
        self._extremes = np.vstack([self._extremes, np.full((extra, 2), np.inf)])

    def add(self, slots: Integers, seconds: NDArray[np.float64]) -> None:
        buckets = np.minimum(np.rint(np.log1p(seconds) / _STEP), _BUCKETS - 1).astype(np.int64)
        self._counts.add(slots, buckets, 1)
        np.minimum.at(self._extremes.reshape(-1), slots * 2, seconds)
        np.minimum.at(self._extremes.reshape(-1), slots * 2 + 1, -seconds)

    def move(self, moves: Integers) -> None:
        self._counts.move(moves)
        old, self._extremes = self._extremes, np.full((len(self._counts.table), 2), np.inf)
        np.minimum.at(self._extremes, moves[: len(old)], old)

    def percentiles(self, slot: int) -> Percentiles | None:
        totals = np.cumsum(self._counts.table[slot])
        if not totals[-1]:
            return None
        least, greatest = self._extremes[slot] * (1, -1)
        buckets = np.searchsorted(totals, totals[-1] * np.array([0.5, 0.9, 0.99]))
        middle = np.clip(np.expm1(buckets * _STEP), least, greatest)
        return Percentiles(*(round(float(value), 3) for value in (least, *middle, greatest)))
