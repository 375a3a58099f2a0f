"""Tells misses from hits with MONITOR alone.

A read was surely a miss if its key had just expired or been deleted, or is still absent a moment
later. It was probably one if a write followed it. Probes take effect at their own place in the
stream, so a key that is deleted after a hit is not mistaken for one that was absent.
"""

import math
import random
import re
from dataclasses import dataclass

from cachectl.traffic.miss_tracker import MissTracker
from cachectl.traffic.tally import TrafficTally

PROBES_A_TURN = 250
_MOST_KEYS = 100_000
_BUSY_KEY_READS = 4
_CLOCK_ERROR_S = 0.002
_STAYS_ABSENT_S = 1.0  # for longer, a command that is not followed here may have written it
_STAYS_PRESENT_S = 5.0  # for a write that does not show its TTL
_TTL = re.compile(rb'(?i)"(ex|px)" "(\d+)"(?: "(?:nx|xx|get)")*$')
_TTL_ARGUMENT_UNITS = {b"setex": 1, b"expire": 1, b"psetex": 1000, b"pexpire": 1000}


@dataclass(frozen=True)
class Probe:
    """Each key of `weights` stands for that many of `covered`."""

    covered: list[bytes]
    weights: dict[bytes, float]


class _Guess(float):
    """A time until which a key is probably there. After it, nothing is known."""


class MissEstimator:
    def __init__(self, tracker: MissTracker, tally: TrafficTally) -> None:
        self._tracker, self._tally = tracker, tally
        self.ends_at_s: dict[bytes, float] = {}  # when a key expires, or was deleted
        self._undecided: dict[bytes, int] = {}  # reads, by key
        self._first_read: dict[bytes, bytes] = {}  # the start of that line, which has its time
        self._before_delete: dict[bytes, int] = {}
        self._unprobed: set[bytes] = set()
        self.evicting = False  # then a key can go before its TTL ends

    def read(self, key: bytes, stamp: bytes) -> None:
        ends_at_s = self.ends_at_s.get(key)
        if ends_at_s is not None:
            gone_s = self._tracker.now_s - ends_at_s
            if gone_s < -_CLOCK_ERROR_S and not self.evicting:
                return
            if _CLOCK_ERROR_S <= gone_s < _STAYS_ABSENT_S and not isinstance(ends_at_s, _Guess):
                self._before_delete.pop(key, None)
                self._tracker.miss(key, self._tracker.now_s)
                return
        if key in self._undecided:
            self._undecided[key] += 1
        else:
            self._undecided[key], self._first_read[key] = 1, stamp

    def _take_time(self, key: bytes) -> float | None:
        stamp = self._first_read.pop(key, None)
        return float(stamp.partition(b" ")[0]) if stamp else None

    def take_read(self, key: bytes) -> bool:
        reads = self._undecided.pop(key, 0)
        if reads > 1:
            self._undecided[key] = reads - 1
        return bool(reads)

    def write(self, key: bytes, ttl_s: float | None) -> bool:
        """Returns whether a read that was never probed may explain it."""
        now_s, ends_at_s = self._tracker.now_s, self.ends_at_s.get(key, 0)
        # DEL and then a write is how a list or a hash is filled.
        if refilled := bool(self._before_delete.pop(key, 0)):
            self._tally.doubtful_hits[key] -= 1
        if refilled or self.take_read(key):
            self._tracker.miss(key, self._take_time(key), late=ends_at_s > now_s)
            self._tally.guessed_misses[key] += not refilled
        if len(self.ends_at_s) > _MOST_KEYS:
            self.ends_at_s.clear()
        if ttl_s is not None:
            self.ends_at_s[key] = now_s + ttl_s
        elif ends_at_s <= now_s:
            self.ends_at_s[key] = _Guess(now_s + _STAYS_PRESENT_S)
        return key in self._unprobed

    def delete(self, key: bytes) -> None:
        self.ends_at_s[key] = self._tracker.now_s - 2 * _CLOCK_ERROR_S
        if reads := self._undecided.pop(key, 0):
            self._before_delete[key] = reads
            self._tally.doubtful_hits[key] += reads

    def set_ttl(self, key: bytes, ttl_s: float | None) -> None:
        """It does nothing to a key that is absent, so it tells only of one known to be there."""
        present = self.ends_at_s.pop(key, 0) > self._tracker.now_s
        if present and ttl_s is not None:
            self.ends_at_s[key] = self._tracker.now_s + ttl_s

    def forget_all(self) -> None:
        self.ends_at_s.clear()
        self._undecided.clear()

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
                self.ends_at_s.pop(key, None)
                self._tracker.miss(key, self._take_time(key), reads, weight=probe.weights[key])
                if others := int(reads * (probe.weights[key] - 1) + random.random()):
                    self._tally.sampled_misses[key] += others
        for remembered in (self._unprobed, self._before_delete, self.ends_at_s):
            if len(remembered) > _MOST_KEYS:
                remembered.clear()
        self._unprobed.update(key for key in probe.covered if key not in probe.weights)
        for key in probe.covered:
            self._undecided.pop(key, None)
        if len(self._first_read) > _MOST_KEYS:
            self._first_read = {k: at for k, at in self._first_read.items() if k in self._undecided}


def ttl_of(command: bytes, rest: bytes) -> float | None:
    """Seconds, from what follows the key in a command's line; None if that cannot be told."""
    name = command.lower()
    if name in _TTL_ARGUMENT_UNITS:
        ttl = rest[2:22].partition(b'"')[0]
        return int(ttl) / _TTL_ARGUMENT_UNITS[name] if ttl.isdigit() else None
    if match := _TTL.search(rest[-60:]):
        return int(match[2]) / (1 if match[1].lower() == b"ex" else 1000)
    return math.inf if name == b"set" and rest.count(b'" "') == 0 else None
