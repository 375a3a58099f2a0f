"""How many keys expire in each coming second, and where they bunch into cliffs."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

HORIZON_S = 45 * 86_400
# Keys with a TTL of a few seconds always look bunched, and nobody could act in time.
_TOO_SOON_S = 5
_JITTER = 0.15
_WINDOW_S = (20, 1800)
_SAME_CLIFF_S = 3
_LEAST_OBSERVED = 12  # fewer keys of a sample can share a second by chance


@dataclass(frozen=True)
class Cliff:
    start_s: int
    end_s: int  # inclusive
    keys: int
    peak_per_s: int


@dataclass(frozen=True)
class Span:
    from_s: int
    to_s: int  # exclusive
    keys: int
    peak_per_s: int


@dataclass(frozen=True, eq=False)
class Forecast:
    """Seconds count from `origin_s`, a Unix time on the server's clock."""

    origin_s: int
    seconds: Integers  # ascending; only those in which something expires
    observed: Integers
    weight: float = 1.0  # keys that each observed one stands for
    observed_later: int = 0  # past the horizon

    @property
    def peak_per_s(self) -> int:
        return round(int(self.observed.max(initial=0)) * self.weight)

    @property
    def least_seen_per_s(self) -> float:
        """The lowest cliff that can be told from chance."""
        return _LEAST_OBSERVED * self.weight if self.weight > 1 else 1

    def busiest(self, stretch_s: int) -> int:
        """The most keys observed in any `stretch_s` seconds in a row."""
        totals = np.concatenate([[0], np.cumsum(self.observed)])
        ends = np.searchsorted(self.seconds, self.seconds + stretch_s)
        return int((totals[ends] - totals[:-1]).max(initial=0))

    def bulk_s(self) -> list[int]:
        """The seconds that bound the middle 98% of expiries, and the busiest one."""
        if not len(self.seconds):
            return []
        totals = np.cumsum(self.observed)
        places = [
            *np.searchsorted(totals, totals[-1] * np.array([0.01, 0.99])),
            self.observed.argmax(),
        ]
        return [int(self.seconds[place]) for place in places]

    def spans(self, edges_s: list[int]) -> list[Span]:
        places = np.searchsorted(self.seconds, edges_s).tolist()
        spans = []
        for index in range(len(edges_s) - 1):
            counts = self.observed[places[index] : places[index + 1]]
            keys, peak = (
                round(int(n) * self.weight) for n in (counts.sum(), counts.max(initial=0))
            )
            spans.append(Span(edges_s[index], edges_s[index + 1], keys, peak))
        return spans

    def log_spans(self, count: int) -> list[Span]:
        """Ever wider spans, so that the next minute and the next month fit in one chart."""
        if not len(self.seconds):
            return []
        end_s = max(int(self.seconds[-1] * 1.2) + 1, count)
        edges = np.round(np.geomspace(10, end_s + 10, count + 1) - 10).astype(np.int64)
        steps = np.arange(count + 1)
        return self.spans((np.maximum.accumulate(edges - steps) + steps).tolist())

    def cliffs(self, least_per_s: float, ratio: float) -> list[Cliff]:
        """Seconds with `ratio` times the expiries that ordinary jitter would leave in them."""
        least = max(least_per_s / self.weight, _LEAST_OBSERVED if self.weight > 1 else 1)
        tall = (self.observed >= least) & (self.seconds > _TOO_SOON_S)
        seconds, counts = self.seconds[tall], self.observed[tall]
        width = np.clip(seconds * _JITTER, *_WINDOW_S)
        start = np.maximum(seconds - width / 2, 0)
        totals = np.concatenate([[0], np.cumsum(self.observed)])
        low, high = np.searchsorted(self.seconds, [start, start + width])
        steep = counts >= ratio * (totals[high] - totals[low]) / width
        seconds = seconds[steep]
        runs = np.split(seconds, np.flatnonzero(np.diff(seconds) > _SAME_CLIFF_S) + 1)
        return [self._cliff(int(run[0]), int(run[-1])) for run in runs if len(run)]

    def _cliff(self, start_s: int, end_s: int) -> Cliff:
        (span,) = self.spans([start_s, end_s + 1])
        return Cliff(start_s, end_s, span.keys, span.peak_per_s)


class ExpiryCounter:
    def __init__(self, now_ms: int) -> None:
        self._origin_s = now_ms // 1000
        # Untouched pages of zeros take no memory. The last cell counts all that come later.
        self._counts = np.zeros(HORIZON_S + 1, np.int32)

    def add(self, deadlines_ms: Integers) -> Integers:
        """Returns each deadline's second."""
        seconds = np.clip(deadlines_ms // 1000 - self._origin_s, 0, HORIZON_S)
        np.add.at(self._counts, seconds, np.int32(1))
        return seconds

    def forecast(self, weight: float = 1.0) -> Forecast:
        seconds = np.flatnonzero(self._counts[:-1])
        observed = self._counts[seconds].astype(np.int64)
        return Forecast(self._origin_s, seconds, observed, weight, int(self._counts[-1]))
