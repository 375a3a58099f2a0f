"""Plays the extra memory of a larger server: it holds the keys that the real one evicts.

A miss of such a ghost would have been a hit there. Keys are hashes, and this does no I/O.
"""

import heapq
import math
import random
from bisect import insort
from collections import OrderedDict
from dataclasses import dataclass

# Redis's own choices, for its LFU policies.
_NEW_COUNTER, _SAMPLES, _POOL = 5, 5, 16
_MOST_RETURNED = 30_000


@dataclass(frozen=True)
class Lfu:
    log_factor: float = 10
    decay_s: float = 60

    def reads_for_a_step(self, counter: int) -> float:
        return max(counter - _NEW_COUNTER, 0) * self.log_factor + 1


@dataclass(slots=True)
class _Ghost:
    size_bytes: float
    deadline_s: float
    counter: int
    read_s: float
    place: int = 0


class GhostTier:
    def __init__(self, capacity_bytes: float, lfu: Lfu | None, rng: random.Random) -> None:
        self.capacity_bytes, self._lfu, self._rng = capacity_bytes, lfu, rng
        self.size_bytes = 0.0
        self.has_filled = False  # only from then on is every would-be hit seen
        self._ghosts: OrderedDict[int, _Ghost] = OrderedDict()  # oldest first
        self._keys: list[int] = []
        self._pool: list[tuple[int, int]] = []
        self._deadlines: list[tuple[float, int]] = []
        # Back in the real server, which has forgotten their counters and renewed their TTLs.
        self._returned: OrderedDict[int, _Ghost] = OrderedDict()

    def __len__(self) -> int:
        return len(self._ghosts)

    def evicted(self, key: int, size_bytes: float, deadline_s: float, now_s: float) -> None:
        if key in self._ghosts:  # it was written again with no miss
            self._remove(key)
        ghost = self._returned.pop(key, None) or _Ghost(size_bytes, deadline_s, _NEW_COUNTER, now_s)
        ghost.deadline_s = min(ghost.deadline_s, deadline_s)
        ghost.place, self._ghosts[key] = len(self._keys), ghost
        self._keys.append(key)
        self.size_bytes += ghost.size_bytes
        if ghost.deadline_s < math.inf:
            heapq.heappush(self._deadlines, (ghost.deadline_s, key))
        self._expire(now_s)
        while self.size_bytes > self.capacity_bytes and self._ghosts:
            self.has_filled = True
            self._remove(self._least_read(now_s) if self._lfu else next(iter(self._ghosts)))

    def missed(self, key: int, now_s: float) -> float:
        """The hits that the larger server gains by it: 1 if it would have had the key."""
        if key not in self._ghosts:
            # It has expired. There it did so sooner, so part of the earlier hit was only a delay.
            ghost = self._returned.pop(key, None)
            if ghost and ghost.read_s < ghost.deadline_s < now_s:
                return (ghost.deadline_s - now_s) / (now_s - ghost.read_s)
            return 0
        ghost = self._remove(key)
        if ghost.deadline_s <= now_s:
            return 0
        if lfu := self._lfu:
            counter = self._counter(ghost, now_s)
            ghost.counter = counter + (self._rng.random() * lfu.reads_for_a_step(counter) < 1)
        ghost.read_s = now_s
        if lfu or ghost.deadline_s < math.inf:
            self._returned[key] = ghost
            if len(self._returned) > _MOST_RETURNED:
                self._returned.popitem(last=False)
        return 1

    def _remove(self, key: int) -> _Ghost:
        ghost, last = self._ghosts.pop(key), self._keys.pop()
        if last != key:
            self._keys[ghost.place], self._ghosts[last].place = last, ghost.place
        self.size_bytes -= ghost.size_bytes
        return ghost

    def _expire(self, now_s: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now_s:
            _, key = heapq.heappop(self._deadlines)
            if key in self._ghosts and self._ghosts[key].deadline_s <= now_s:
                self._remove(key)
        if len(self._deadlines) > 2 * len(self._ghosts) + 100:
            ends = ((ghost.deadline_s, key) for key, ghost in self._ghosts.items())
            self._deadlines = sorted(end for end in ends if end[0] < math.inf)

    def _counter(self, ghost: _Ghost, now_s: float) -> int:
        period_s = self._lfu.decay_s if self._lfu else 0
        decays = int(now_s // period_s - ghost.read_s // period_s) if period_s else 0
        return max(ghost.counter - decays, 0)

    def _least_read(self, now_s: float) -> int:
        """As Redis finds it: among a few at random, and the best of earlier draws."""
        while True:
            for key in self._rng.choices(self._keys, k=_SAMPLES):
                counter = self._counter(self._ghosts[key], now_s)
                insort(self._pool, (counter, key), key=lambda entry: entry[0])
            del self._pool[_POOL:]
            while self._pool:
                if (key := self._pool.pop(0)[1]) in self._ghosts:
                    return key
