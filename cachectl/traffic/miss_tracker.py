"""Follows each missing key until it is filled, to tell how the application treats misses."""

from collections.abc import Iterable
from dataclasses import dataclass

from cachectl.traffic.departures import Cause
from cachectl.traffic.load_times import TimedLoad
from cachectl.traffic.tally import TrafficTally

_LONGEST_LOAD_S = 5.0
_LONG_ENOUGH_S = 1.0  # at a window's end, a younger miss may yet be filled
_WARM_UP_S = 0.5  # until then, a write's miss may have come before the window
_TOGETHER_S = 1.0
_MOST_OPEN = 100_000
_LONGEST_TIMED_S = 60.0
_MOST_TIMED = 16  # of the callers that miss one key together

_Start = tuple[float, float, float]  # of a load: when, its weight and its share, as in TimedLoad


@dataclass(slots=True)
class _Episode:
    began_s: float
    cause: Cause
    starts: list[_Start]  # of the loads that have not ended, oldest first
    misses: int = 0
    fills: int = 0
    claimed: int = 0  # misses that the client library has since reported itself
    filled_s: float = 0.0

    def awaits_fill(self, now_s: float) -> bool:
        """Loads that began together end together. Callers who shared one load never write."""
        return not self.fills or (self.fills < self.misses and now_s - self.filled_s < _TOGETHER_S)


class MissTracker:
    def __init__(self, tally: TrafficTally, *, replica: bool) -> None:
        self._tally, self._replica = tally, replica
        self._open: dict[bytes, _Episode] = {}  # oldest first
        self._overdue: dict[bytes, list[_Start]] = {}  # counted as unfilled, but still timed
        self.began_s = self.now_s = self._swept_s = 0.0

    def read(self, key: bytes) -> None:
        if self._tally.history:
            self._tally.history.read(key, self.now_s - self.began_s)

    def miss(
        self,
        key: bytes,
        at_s: float | None,
        count: int = 1,
        *,
        late: bool = False,
        otherwise: Cause = "never_seen",
        weight: float = 1,
        share: float = 1,
    ) -> None:
        """`at_s` is when it was read, if that is known.

        A `late` miss is one that is learned of only when its fill arrives.
        """
        self._tally.misses[key] += count
        episode, departures = self._open.get(key), self._tally.departures
        if episode is None or (episode.fills and not late):
            self._open.pop(key, None)
            episode = self._open[key] = _Episode(self.now_s, otherwise, self._overdue.pop(key, []))
        if history := self._tally.history:
            in_window_s = (at_s or self.now_s) - self.began_s
            history.miss(key, in_window_s, weight, joins=bool(episode.misses))
            if count > 1:
                history.miss(key, self.now_s - self.began_s, weight * (count - 1), joins=True)
        if at_s is not None and len(episode.starts) < _MOST_TIMED:
            episode.starts.append((at_s, weight, share))
        episode.misses += count
        if departures:
            self._tally.causes[departures.cause(key) or episode.cause][key] += count

    def left(self, key: bytes, cause: Cause) -> None:
        if self._tally.history and cause == "invalidated" and not self._replica:
            self._tally.history.delete(key)
        # A replica is sent a DEL for each expiry and eviction, of which its primary tells.
        if self._tally.departures and not self._replica:
            self._tally.departures.left(key, cause)

    def all_left(self, used: Iterable[bytes]) -> None:
        """A flush names no key, so this is of those that were lately used and not missed."""
        for key in used if self._tally.departures else ():
            if key not in self._open or self._open[key].fills:
                self.left(key, "invalidated")

    def claim(self, key: bytes, share: float) -> None:
        """The library says that it missed. Redis called it a hit if the key held only a lease."""
        episode = self._open.get(key)
        if episode is None or episode.claimed >= episode.misses:
            # An entry that is there and cannot be used has had a tag evicted, or a writer's mark.
            late = episode is not None and not episode.fills
            self.miss(key, self.now_s, late=late, otherwise="invalidated")
        episode = self._open[key]
        if not episode.claimed and len(episode.starts) == 1:  # its load begins now, with the lock
            episode.starts[0] = (self.now_s, 1, share)
        episode.claimed += 1

    def _came_back(self, key: bytes) -> None:
        if self._tally.departures and not self._replica:
            self._tally.departures.came_back(key)

    def close(self, key: bytes) -> None:
        self._came_back(key)
        self._open.pop(key, None)
        self._overdue.pop(key, None)

    def write(self, key: bytes, *, whole: bool, explained: bool = False) -> None:
        """A `whole` write replaces the value; others may be one of several that build it."""
        tally, episode = self._tally, self._open.get(key)
        self._came_back(key)
        if tally.history:
            tally.history.write(key, self.now_s - self.began_s)
        if starts := self._overdue.pop(key, None):
            self._time(key, starts)
        if episode is not None and episode.awaits_fill(self.now_s):
            if episode.fills and not whole:
                return
            episode.fills, episode.filled_s = episode.fills + 1, self.now_s
            tally.fills[key] += 1
            self._time(key, episode.starts)
            if episode.fills > 1:
                tally.repeated_fills[key] += 1
                tally.shared_misses[key] -= 1
            elif episode.misses > 1:
                tally.shared_misses[key] += episode.misses - 1
            if self._replica:  # the primary saw this write with no miss before it
                tally.overwrites[key] -= 1
        elif whole and not (explained or self._replica) and self.now_s - self.began_s >= _WARM_UP_S:
            tally.overwrites[key] += 1

    def _time(self, key: bytes, starts: list[_Start]) -> None:
        """A pool can send a fill on any connection, so it is taken for that of the oldest miss."""
        if starts:
            at_s, weight, share = starts.pop(0)
            if 0 <= self.now_s - at_s <= _LONGEST_TIMED_S:
                self._tally.note_load(key, TimedLoad(self.now_s - at_s, weight, share))

    def sweep(self, *, final: bool = False) -> None:
        crowded = len(self._open) > _MOST_OPEN
        if not (final or crowded or self.now_s - self._swept_s >= 1):
            return
        self._swept_s = self.now_s
        closed: list[bytes] = []
        for key, episode in self._open.items():
            age_s = self.now_s - episode.began_s
            if not (
                final or age_s >= _LONGEST_LOAD_S or (crowded and len(closed) < _MOST_OPEN / 2)
            ):
                break
            closed.append(key)
            if not episode.fills and age_s >= _LONG_ENOUGH_S:
                self._tally.unfilled_misses[key] += episode.misses
        if len(self._overdue) > _MOST_OPEN / 2:
            self._overdue.clear()
        for key in closed:
            episode = self._open.pop(key)
            if not episode.fills:
                self._overdue[key] = episode.starts
