"""Decides how soon the next load may begin."""

import statistics
from collections import defaultdict, deque

from cachectl.coldstart.key_file import SavedKey
from cachectl.warm.fillers import Attempt

_RECENT = 5
_SLOW_FACTOR = 2
_SLACK_S = 0.025  # for what a request does beside the load
_MOST_SLOWDOWN = 20
_RECOVERY = 0.8
_LONGEST_GAP_S = 5


class Pace:
    """When loads take n times as long as they may, it begins them n times as seldom."""

    def __init__(self, rate: float, concurrency: int) -> None:
        self._gap_s, self._concurrency = 1 / rate, concurrency
        self._recent_s: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._usual_s: dict[str, float] = {}
        self._took_s, self._lag, self._backoff = 0.0, 1.0, 1.0

    @property
    def slowdown(self) -> float:
        return min(max(self._lag, self._backoff), _MOST_SLOWDOWN)

    @property
    def gap_s(self) -> float:
        if self.slowdown == 1:
            return self._gap_s
        # Slow loads already fill every caller, so a gap must be longer than that to ease anything.
        unhindered_s = max(self._gap_s, self._took_s / self._concurrency)
        return max(min(unhindered_s * self.slowdown, self._took_s + _LONGEST_GAP_S), self._gap_s)

    def note(self, key: SavedKey, attempt: Attempt) -> None:
        self._backoff *= 2 if attempt.overloaded else _RECOVERY
        self._backoff = min(max(self._backoff, 1), _MOST_SLOWDOWN)
        if attempt.problem or attempt.gone:
            return
        recent = self._recent_s[key.family]
        recent.append(attempt.seconds)
        self._took_s = statistics.median_low(recent)
        # The saved time is from before the trouble, which may have begun before our first load.
        usual_s = self._usual_s.get(key.family, key.load_seconds or float("inf"))
        if len(recent) == _RECENT:
            usual_s = self._usual_s[key.family] = min(usual_s, self._took_s)
        if len(recent) > 1:  # the first also makes connections
            self._lag = max(self._took_s / (_SLOW_FACTOR * usual_s + _SLACK_S), 1)
