"""How long a family's loads take, from each miss to its fill, in bounded memory."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

_STEPS = 100  # of the histogram, for each factor of e: they are 1% apart
_SHORTEST_S = 1e-6
# A key that had no row can be written long after its miss. That is no load, unless all are slow.
_PLAUSIBLE_S, _PLAUSIBLE_MEDIANS = 5.0, 10


class TimedLoad(NamedTuple):
    seconds: float
    weight: float = 1  # how many loads it stands for
    share: float = 1  # of its caller's time, which the misses of one MGET divide among them


@dataclass(frozen=True)
class LoadTime:
    median_s: float
    busy_s: float  # the mean time for which a load keeps a connection busy


class LoadHistogram:
    def __init__(self) -> None:
        self._loads: dict[int, float] = defaultdict(float)
        self._busy_s: dict[int, float] = defaultdict(float)

    def add(self, load: TimedLoad) -> None:
        step = round(math.log(max(load.seconds, _SHORTEST_S)) * _STEPS)
        self._loads[step] += load.weight
        self._busy_s[step] += load.seconds * load.weight * load.share

    def absorb(self, other: "LoadHistogram") -> None:
        for step, loads in other._loads.items():
            self._loads[step] += loads
            self._busy_s[step] += other._busy_s[step]

    def summary(self) -> LoadTime | None:
        left = sum(self._loads.values()) / 2
        for step in sorted(self._loads):
            left -= self._loads[step]
            if left <= 0:
                median_s = math.exp(step / _STEPS)
                return LoadTime(median_s, self._mean_s(median_s))
        return None

    def _mean_s(self, median_s: float) -> float:
        last = math.log(max(_PLAUSIBLE_S, _PLAUSIBLE_MEDIANS * median_s)) * _STEPS
        steps = [step for step in self._loads if step <= last]
        return sum(self._busy_s[s] for s in steps) / sum(self._loads[s] for s in steps)
