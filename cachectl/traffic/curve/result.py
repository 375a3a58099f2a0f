"""A hit rate for each size of memory."""

import datetime
import itertools
import math
from dataclasses import dataclass

FACTORS = (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4)


def little_gain(hit_rate: float) -> float:
    """For twice the memory: a tenth of the misses, but from 0.2 to 2 points."""
    return min(max((1 - hit_rate) / 10, 0.002), 0.02)


@dataclass(frozen=True)
class Point:
    factor: float
    maxmemory_bytes: int
    hit_rate: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None  # why there is no hit rate
    needs_seconds: float | None = None  # the window that would tell, if one would


@dataclass(frozen=True)
class Curve:
    points: tuple[Point, ...]
    began: datetime.datetime
    seconds: float
    lookups: int
    own_hits: int = 0  # what its probes added to the server's counters
    own_misses: int = 0
    notes: tuple[str, ...] = ()
    interrupted: bool = False

    def at(self, factor: float) -> Point:
        return next(point for point in self.points if point.factor == factor)

    @property
    def known(self) -> list[Point]:
        return [point for point in self.points if point.hit_rate is not None]

    @property
    def knee(self) -> Point | None:
        """The size past which little is gained, as far as sizes are known."""
        knee = None
        for small, large in reversed(list(itertools.pairwise(self.known))):
            gain = (large.hit_rate or 0) - (small.hit_rate or 0)
            if gain / math.log2(large.factor / small.factor) >= little_gain(small.hit_rate or 0):
                break
            knee = small
        return knee

    @property
    def worth_buying(self) -> Point | None:
        """Today's size or a larger one. None if no larger one is known."""
        if not self.known or self.known[-1].factor <= 1:
            return None
        best = self.knee or self.known[-1]
        return best if best.factor > 1 else self.at(1)
