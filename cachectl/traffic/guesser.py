"""Tells misses from hits with MONITOR alone.

A read was a miss if a fill followed it, or if its key is still absent a moment later. Probes take
effect at their own place in the stream, so a key that is deleted after a hit is not mistaken.
"""

import random
import re
from dataclasses import dataclass

from cachectl.traffic.episodes import Episodes

PROBES_A_TURN = 250
_MOST_KEYS = 100_000
_BUSY_KEY_READS = 4
_TTL = re.compile(rb'(?i)"(ex|px)" "(\d+)"(?: "(?:nx|xx|get)")*$')


@dataclass(frozen=True)
class Probe:
    """Each key of `weights` stands for that many of `covered`."""

    covered: list[bytes]
    weights: dict[bytes, float]


class Guesser:
    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self._undecided: dict[bytes, int] = {}  # reads, by key
        self._present_until_s: dict[bytes, float] = {}
        self._unprobed: set[bytes] = set()
        self.evicting = False  # then a key can go before its TTL ends

    def read(self, key: bytes) -> None:
        if self.evicting or self._present_until_s.get(key, 0) <= self._episodes.now_s:
            self._undecided[key] = self._undecided.get(key, 0) + 1

    def take_read(self, key: bytes) -> bool:
        reads = self._undecided.pop(key, 0)
        if reads > 1:
            self._undecided[key] = reads - 1
        return bool(reads)

    def write(self, key: bytes, ttl_s: float) -> bool:
        """Returns whether a read that was never probed may explain it."""
        if self.take_read(key):
            self._episodes.miss(key, late=key in self._present_until_s)
        if len(self._present_until_s) > _MOST_KEYS:
            self._present_until_s.clear()
        # A second short, because the stream's clock moves once a batch.
        self._present_until_s[key] = self._episodes.now_s + ttl_s - 1
        return key in self._unprobed

    def forget(self, key: bytes | None, *, deleted: bool) -> None:
        """None is every key."""
        if key is None:
            self._present_until_s.clear()
            self._undecided.clear()
        else:
            self._present_until_s.pop(key, None)
            if deleted:
                self._undecided.pop(key, None)

    def plan_probe(self) -> Probe:
        keys = list(self._undecided)
        if len(keys) <= PROBES_A_TURN:
            return Probe(keys, dict.fromkeys(keys, 1.0))
        busy = [key for key, reads in self._undecided.items() if reads >= _BUSY_KEY_READS]
        weights = dict.fromkeys(busy[: PROBES_A_TURN // 2], 1.0)
        rest = [key for key in keys if key not in weights]
        drawn = random.sample(rest, PROBES_A_TURN - len(weights))
        return Probe(keys, weights | dict.fromkeys(drawn, len(rest) / len(drawn)))

    def apply(self, probe: Probe, absent: list[bytes]) -> None:
        for key in absent:
            if reads := self._undecided.get(key):
                self._present_until_s.pop(key, None)
                self._episodes.miss(key, reads)
                self._episodes.unattributed(key, reads * (probe.weights[key] - 1))
        if len(self._unprobed) > _MOST_KEYS:
            self._unprobed.clear()
        self._unprobed.update(key for key in probe.covered if key not in probe.weights)
        for key in probe.covered:
            self._undecided.pop(key, None)


def ttl_of(command: bytes, rest: bytes) -> float:
    """Seconds, from what follows the key in a write's line; 0 if that cannot be told."""
    name = command.lower()
    if name in (b"setex", b"psetex"):
        ttl = rest[2:22].partition(b'"')[0]
        return int(ttl) / (1 if name == b"setex" else 1000) if ttl.isdigit() else 0
    tail = rest[-60:]
    if match := _TTL.search(tail):
        return int(match[2]) / (1 if match[1].lower() == b"ex" else 1000)
    return float("inf") if name == b"set" and rest.count(b'" "') == 0 else 0
