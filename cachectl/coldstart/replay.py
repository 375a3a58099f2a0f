"""What one family's observed reads would load after a flush, averaged over every moment for it.

A read's *age* is how long before it the flush came. A read is a load at every age up to the time
since its key was last read or written, since anything earlier has been flushed. So each read adds
one range of ages. Divided by the time in which a read of that age could be observed, they add up
to the loads a second.
"""

import bisect
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cachectl.traffic.history import AT_ANY_AGE, KeyHistory, Miss
from cachectl.traffic.load_times import LoadTime

_STEPS = 20  # of age, in a second
_SHORTEST_S = 0.001
_LIVES_IN_STEP = 5  # after that, keys are taken to have drifted apart
# Evenly spread gaps between random arrivals, whose mean is 1.
_GAPS = [-math.log(1 - (n + 0.5) / 32) for n in range(32)]


@dataclass(frozen=True)
class Replay:
    """Each list has a figure for each second after the flush."""

    loads: list[float]
    in_flight: list[float]  # zeros, with no load time


class _Ranges:
    """Adds up ranges of ages, each in constant time."""

    def __init__(self, seconds: int) -> None:
        self._last = seconds * _STEPS
        self._ending, self._parts = [0.0] * (self._last + 1), [0.0] * (self._last + 1)

    def add_until(self, age_s: float, weight: float) -> None:
        step, part = divmod(max(age_s, 0) * _STEPS, 1)
        at = min(int(step), self._last)
        self._ending[at] += weight
        self._parts[at] += weight * part

    def add(self, from_s: float, until_s: float, weight: float) -> None:
        if from_s < until_s:
            self.add_until(until_s, weight)
            self.add_until(from_s, -weight)

    def heights(self) -> NDArray[np.float64]:
        """The mean of each step."""
        ending_later = np.cumsum(self._ending[:0:-1])[::-1]
        heights: NDArray[np.float64] = ending_later + np.array(self._parts[:-1])
        return heights.clip(min=0)  # of what rounding leaves


def replay(
    keys: Iterable[KeyHistory], observed_s: float, time: LoadTime | None, repeating: float
) -> Replay:
    """`repeating` is the share of callers that load a key while another is already loading it."""
    seconds = int(observed_s)
    load_s, busy_s = (time.median_s, time.busy_s) if time else (0, 0)
    # How long after a read its key spares a caller the load, and for what share of the callers.
    callers = [
        (lag_s, share) for lag_s, share in ((0, 1 - repeating), (load_s, repeating)) if share
    ]
    reads, rates = _Ranges(seconds), _Ranges(seconds)
    for known in keys:
        for lag_s, share in callers:
            _add_key(known, observed_s, lag_s, share * known.weight, repeating, reads, rates)
    ages_s = (np.arange(seconds * _STEPS) + 0.5) / _STEPS
    loads = (reads.heights() / (observed_s - ages_s) + rates.heights()) / _STEPS
    edges_s, begun = np.arange(len(loads) + 1) / _STEPS, np.concatenate([[0], np.cumsum(loads)])
    in_flight = np.interp(ages_s, edges_s, begun) - np.interp(ages_s - busy_s, edges_s, begun)
    return Replay(
        loads.reshape(-1, _STEPS).sum(axis=1).tolist(),
        in_flight.reshape(-1, _STEPS).mean(axis=1).tolist(),
    )


def _add_key(
    known: KeyHistory,
    observed_s: float,
    lag_s: float,
    weight: float,
    repeating: float,
    reads: _Ranges,
    rates: _Ranges,
) -> None:
    reads_s, writes_s = sorted(known.reads_s or ()), sorted(known.writes_s or ())
    mean_gap_s = observed_s / (known.reads or 1)

    def gap_s(at_s: float, earlier_reads: int) -> float:
        if known.reads_s is None:
            return mean_gap_s + lag_s
        if lag_s:
            earlier_reads = bisect.bisect_left(reads_s, at_s - lag_s)
        last_s = reads_s[earlier_reads - 1] if earlier_reads else 0
        if writes_s and (earlier_writes := bisect.bisect_left(writes_s, at_s)):
            last_s = max(last_s, writes_s[earlier_writes - 1])
        return at_s - last_s

    for place, at_s in enumerate(reads_s):
        reads.add_until(gap_s(at_s, place), weight)
    if known.reads_s is None:  # too many to keep, so they are taken to come at random
        for gap in _GAPS:
            rates.add_until(gap * mean_gap_s + lag_s, weight / mean_gap_s / len(_GAPS))
    for miss in known.misses or ():
        # Nobody can wait for a value that is never stored.
        loads = miss.reads * (repeating if miss.joins and known.written else 1)
        own_gap_s = gap_s(miss.at_s, bisect.bisect_left(reads_s, miss.at_s))
        for from_s, until_s, height in _later_ages(miss, own_gap_s):
            reads.add(from_s, min(until_s, miss.at_s), weight * loads * height)


def _later_ages(miss: Miss, gap_s: float) -> Iterator[tuple[float, float, float]]:
    """At which a read that really missed is a load too, and how much it counts at each."""
    if miss.lasted_s == AT_ANY_AGE:
        yield gap_s, math.inf, 1
        return
    # A flush starts every key's life anew, so they end together: one life later, and again.
    life_s = miss.lasted_s
    width_s = max(min(gap_s, life_s), _SHORTEST_S)
    for lives in range(1, _LIVES_IN_STEP):
        yield lives * life_s, lives * life_s + width_s, life_s / width_s
    yield _LIVES_IN_STEP * life_s, math.inf, 1
