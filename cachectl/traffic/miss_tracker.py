"""Follows each missing key until it is filled, to tell how the application treats misses."""

from collections.abc import Iterable
from dataclasses import dataclass

from cachectl.traffic.departures import Cause
from cachectl.traffic.tally import TrafficTally

_LONGEST_LOAD_S = 5.0
_LONG_ENOUGH_S = 1.0  # at a window's end, a younger miss may yet be filled
_WARM_UP_S = 0.5  # until then, a write's miss may have come before the window
_TOGETHER_S = 1.0
_MOST_OPEN = 100_000


@dataclass(slots=True)
class _Episode:
    began_s: float
    cause: Cause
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
        self.began_s = self.now_s = self._swept_s = 0.0

    def miss(
        self, key: bytes, count: int = 1, *, late: bool = False, otherwise: Cause = "never_seen"
    ) -> None:
        """A `late` miss is one that is learned of only when its fill arrives."""
        self._tally.misses[key] += count
        episode, departures = self._open.get(key), self._tally.departures
        if episode is None or (episode.fills and not late):
            self._open.pop(key, None)
            episode = self._open[key] = _Episode(self.now_s, otherwise)
        episode.misses += count
        if departures:
            self._tally.causes[departures.cause(key) or episode.cause][key] += count

    def left(self, key: bytes, cause: Cause) -> None:
        # A replica is sent a DEL for each expiry and eviction, of which its primary tells.
        if self._tally.departures and not self._replica:
            self._tally.departures.left(key, cause)

    def all_left(self, used: Iterable[bytes]) -> None:
        """A flush names no key, so this is of those that were lately used and not missed."""
        for key in used if self._tally.departures else ():
            if key not in self._open or self._open[key].fills:
                self.left(key, "invalidated")

    def claim(self, key: bytes) -> None:
        """The library says that it missed. Redis called it a hit if the key held only a lease."""
        episode = self._open.get(key)
        if episode is None or episode.claimed >= episode.misses:
            # An entry that is there and cannot be used has had a tag evicted, or a writer's mark.
            self.miss(key, late=episode is not None and not episode.fills, otherwise="invalidated")
        self._open[key].claimed += 1

    def _came_back(self, key: bytes) -> None:
        if self._tally.departures and not self._replica:
            self._tally.departures.came_back(key)

    def close(self, key: bytes) -> None:
        self._came_back(key)
        self._open.pop(key, None)

    def write(self, key: bytes, *, whole: bool, explained: bool = False) -> None:
        """A `whole` write replaces the value; others may be one of several that build it."""
        tally, episode = self._tally, self._open.get(key)
        self._came_back(key)
        if episode is not None and episode.awaits_fill(self.now_s):
            if episode.fills and not whole:
                return
            episode.fills, episode.filled_s = episode.fills + 1, self.now_s
            tally.fills[key] += 1
            if episode.fills > 1:
                tally.repeated_fills[key] += 1
                tally.shared_misses[key] -= 1
            elif episode.misses > 1:
                tally.shared_misses[key] += episode.misses - 1
            if self._replica:  # the primary saw this write with no miss before it
                tally.overwrites[key] -= 1
        elif whole and not (explained or self._replica) and self.now_s - self.began_s >= _WARM_UP_S:
            tally.overwrites[key] += 1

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
        for key in closed:
            del self._open[key]
