"""Counters and latency histograms for each key family."""

import logging
import re
from bisect import bisect_left
from dataclasses import dataclass, fields
from time import perf_counter
from typing import Any

from cachectl.client.runtime import STATE_LOCK
from cachectl.client.transport.node import describe
from cachectl.keyspace.shapes import pattern_of

log = logging.getLogger("cachectl.client")

BUCKETS_S = (
    *(0.00001, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005),
    *(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0),
)
MAX_FAMILIES = 100
OTHER = "*"

_KEYS_TO_NAME_A_FAMILY = 20
_MAX_CANDIDATES = 1000
_WARNING_INTERVAL_S = 60
_PREFIX = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,39}:")
_PLAIN_PATTERN = re.compile(r"[A-Za-z0-9_.:/{}*-]{1,100}")


@dataclass(frozen=True)
class Latency:
    """`counts[i]` took at most `BUCKETS_S[i]` and more than the bound before; the last, longer."""

    counts: tuple[int, ...]
    total_s: float


@dataclass(frozen=True)
class FamilyStats:
    """Each read is one local hit, one Redis hit or one miss. A not-found entry is a hit."""

    local_hits: int
    redis_hits: int
    misses: int
    turned_away: int
    loads: int
    refreshes: int
    load_errors: int
    redis_errors: int
    timeouts: int
    unreadable: int
    stale_sets_refused: int
    stale_served: int
    invalidations: int
    failed_invalidations: int
    redis_latency: Latency
    decode_latency: Latency
    load_latency: Latency
    encode_errors: int = 0  # of the load errors; an older process's report has no such count

    @property
    def hits(self) -> int:
        return self.local_hits + self.redis_hits

    @property
    def hit_rate(self) -> float | None:
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None


COUNTERS = tuple(field.name for field in fields(FamilyStats) if field.type is int)
LATENCIES = tuple(field.name for field in fields(FamilyStats) if field.type is Latency)


@dataclass(frozen=True)
class Stats:
    total: FamilyStats
    families: dict[str, FamilyStats]
    breaker_open: bool
    bus_connected: bool
    pending_invalidations: int
    local_entries: int
    local_bytes: int


class Histogram:
    __slots__ = ("counts", "total_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        self.total_s = 0.0

    def add(self, duration_s: float) -> None:
        bucket = bisect_left(BUCKETS_S, duration_s)
        self.counts[bucket] += 1
        self.total_s += duration_s


class Family:
    """The live form of `FamilyStats`. It takes no lock: the GIL does not split an `+= 1`."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.local_hits = self.redis_hits = self.misses = self.loads = self.refreshes = 0
        self.load_errors = self.redis_errors = self.timeouts = self.unreadable = 0
        self.stale_sets_refused = self.stale_served = self.turned_away = 0
        self.invalidations = self.failed_invalidations = self.encode_errors = 0
        self.redis_latency = Histogram()
        self.decode_latency = Histogram()
        self.load_latency = Histogram()


def summed(families: list[Family]) -> FamilyStats:
    totals: dict[str, Any] = {n: sum(getattr(family, n) for family in families) for n in COUNTERS}
    for name in LATENCIES:
        parts = [Histogram(), *(getattr(family, name) for family in families)]
        counts = tuple(map(sum, zip(*(part.counts for part in parts), strict=True)))
        totals[name] = Latency(counts, sum(part.total_s for part in parts))
    return FamilyStats(**totals)


class Telemetry:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self._candidates: dict[str, set[int]] = {}
        self._warned_at: dict[str, float] = {}

    def named(self, pattern: str) -> Family:
        family = self.families.get(pattern)
        if family is None:
            with STATE_LOCK:
                name = pattern if len(self.families) < MAX_FAMILIES - 1 else OTHER
                family = self.families.get(name) or self.families.setdefault(name, Family(name))
        return family

    def family_for(self, key: str, given: str | None) -> Family:
        """A word in a key may be a user's text, so it is published only once many keys share it.

        Until then the key counts under its first segment.
        """
        if given is not None:
            return self.named(given)
        pattern = pattern_of(key.encode())
        family = self.families.get(pattern)
        if family is not None:
            return family
        if "*" in pattern and _PLAIN_PATTERN.fullmatch(pattern):
            with STATE_LOCK:
                if len(self._candidates) >= _MAX_CANDIDATES:
                    self._candidates.clear()
                seen = self._candidates.setdefault(pattern, set())
                seen.add(hash(key))
                if len(seen) >= _KEYS_TO_NAME_A_FAMILY:
                    del self._candidates[pattern]
                    return self.named(pattern)
        prefix = _PREFIX.match(pattern)
        return self.named(prefix[0] + "*" if prefix else OTHER)

    def redis_failed(self, family: Family, fault: Exception) -> None:
        family.redis_errors += 1
        self.warn(f"Loading without the cache: {describe(fault)}")

    def warn(self, message: str) -> None:
        """Once a minute for each message, since an outage repeats it on every call."""
        now = perf_counter()
        if message not in self._warned_at or now - self._warned_at[message] > _WARNING_INTERVAL_S:
            if len(self._warned_at) >= _MAX_CANDIDATES:
                self._warned_at = {}
            self._warned_at[message] = now
            log.warning("%s", message)
