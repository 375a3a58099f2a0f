"""Counters and latency histograms for each key family."""

import logging
import re
import secrets
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from cachectl.client.runtime import STATE_LOCK
from cachectl.client.stats.tracing import Tracing
from cachectl.keynames.shapes import pattern_of
from cachectl.protocol.faults import Refusal, SetupFault
from cachectl.protocol.reasons import EXPLANATIONS, Reason
from cachectl.protocol.reports import BUCKETS_S, COUNTERS, LATENCIES, FamilyStats, Latency

log = logging.getLogger("cachectl.client")

MAX_FAMILIES = 100
OTHER = "*"

_KEYS_TO_NAME_A_FAMILY = 20
_MAX_CANDIDATES = 1000
_MOST_KEYS_REMEMBERED = 4096
_WARNING_INTERVAL_S = 60
_MISSES_TO_WORRY = 3  # for one reason, in a family that has never hit
_PREFIX = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,39}:")
_PLAIN_PATTERN = re.compile(r"[A-Za-z0-9_.:/{}*-]{1,100}")
_LONGEST_KEY = 300  # of which a family is found; a longer pattern is never published


class Histogram:
    __slots__ = ("counts", "total_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(BUCKETS_S) + 1)
        self.total_s = 0.0

    def add(self, duration_s: float) -> None:
        bucket = bisect_left(BUCKETS_S, duration_s)
        self.counts[bucket] += 1
        self.total_s += duration_s


class FamilyCounters:
    """The live form of `FamilyStats`. It takes no lock: the GIL does not split an `+= 1`."""

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.local_hits = self.redis_hits = self.misses = self.loads = self.refreshes = 0
        self.load_errors = self.redis_errors = self.timeouts = self.unreadable = 0
        self.stale_sets_refused = self.stale_served = self.turned_away = self.unshared_loads = 0
        self.invalidations = self.failed_invalidations = self.encode_errors = 0
        self.not_stored: dict[str, int] = {}
        self.redis_latency = Histogram()
        self.decode_latency = Histogram()
        self.load_latency = Histogram()

    def count_turned_away(self) -> None:
        self.misses += 1
        self.turned_away += 1


def summed(families: Sequence[FamilyCounters | FamilyStats]) -> FamilyStats:
    totals: dict[str, Any] = {n: sum(getattr(family, n) for family in families) for n in COUNTERS}
    for name in LATENCIES:
        parts = [Histogram(), *(getattr(family, name) for family in families)]
        counts = tuple(map(sum, zip(*(part.counts for part in parts), strict=True)))
        totals[name] = Latency(counts, sum(part.total_s for part in parts))
    not_stored: Counter[str] = Counter()
    for family in families:
        not_stored.update(family.not_stored.copy())  # another thread may add a reason
    return FamilyStats(**totals, not_stored=dict(not_stored))


def describe(fault: Exception) -> str:
    """A cause that is safe to log. An error reply can quote keys and values, so only its code."""
    return f"Redis answered {fault.code}" if isinstance(fault, Refusal) else str(fault)


class Telemetry:
    def __init__(self, *, quiet: bool = False) -> None:
        self.id, self.began = secrets.token_hex(8), perf_counter()  # of these counters
        self.tracing = Tracing()
        self._quiet = quiet
        self._setup_faults: dict[object, tuple[SetupFault, float]] = {}  # by source, and when
        self.families: dict[str, FamilyCounters] = {}
        self._by_key: dict[str, FamilyCounters] = {}  # until a new family may fit them better
        self._candidates: dict[str, set[int]] = {}
        self._warned_at: dict[str, float] = {}

    def named(self, pattern: str) -> FamilyCounters:
        family = self.families.get(pattern)
        if family is None:
            with STATE_LOCK:
                name = pattern if len(self.families) < MAX_FAMILIES - 1 else OTHER
                if name not in self.families:
                    self.families[name], self._by_key = FamilyCounters(name), {}
                family = self.families[name]
        return family

    def family_for(self, key: str, given: str | None) -> FamilyCounters:
        """A word in a key may be a user's text, so it is published only once many keys share it.

        Until then the key counts under its first segment, by the same rule, or else under `*`.
        """
        if given is not None:
            return self.named(given)
        start = key[:_LONGEST_KEY]
        family = self._by_key.get(start)
        if family is None:
            if len(self._by_key) >= _MOST_KEYS_REMEMBERED:
                self._by_key = {}
            family = self._by_key[start] = self._family_of(start)
        return family

    def _family_of(self, key: str) -> FamilyCounters:
        pattern = pattern_of(key.encode())
        family = self.families.get(pattern)
        if family is not None:
            return family
        if "*" in pattern and _PLAIN_PATTERN.fullmatch(pattern) and self._is_common(pattern, key):
            return self.named(pattern)
        if prefix := _PREFIX.match(pattern):
            wider = prefix[0] + "*"
            if wider in self.families or self._is_common(wider, key):
                return self.named(wider)
        return self.named(OTHER)

    def _is_common(self, pattern: str, key: str) -> bool:
        with STATE_LOCK:
            if len(self._candidates) >= _MAX_CANDIDATES:
                self._candidates.clear()
            seen = self._candidates.setdefault(pattern, set())
            if len(seen) < _KEYS_TO_NAME_A_FAMILY:
                seen.add(hash(key))
            return len(seen) >= _KEYS_TO_NAME_A_FAMILY

    def not_stored(self, family: FamilyCounters, reason: Reason, detail: str = "") -> None:
        """What a healthy application also meets is a warning only if the family never hits."""
        count = family.not_stored[reason.value] = family.not_stored.get(reason, 0) + 1
        said = EXPLANATIONS[reason]
        never_hits = count >= _MISSES_TO_WORRY and not (family.local_hits or family.redis_hits)
        level = logging.INFO if said.is_usual and not never_hits else logging.WARNING
        words = [f"{family.pattern} was not cached ({reason}).", said.what, detail, said.change]
        self.warn(" ".join(filter(None, words)), level, f"{family.pattern} {reason} {level}")

    def redis_failed(self, family: FamilyCounters, fault: Exception) -> None:
        family.redis_errors += 1
        if not isinstance(fault, SetupFault):
            self.warn(f"Loading without the cache: {describe(fault)}")

    def setup_failed(self, fault: SetupFault, source: object = None) -> None:
        """It stands until its `source` is mended, or it has not recurred for a minute."""
        self._setup_faults[source] = fault, perf_counter()
        self.warn(f"The cache is set up wrongly: {fault}. {fault.hint}".strip(), logging.ERROR)

    def setup_mended(self, source: object = None) -> None:
        self._setup_faults.pop(source, None)

    def setup_fault(self) -> SetupFault | None:
        since = perf_counter() - _WARNING_INTERVAL_S
        return next((f for f, at in list(self._setup_faults.values()) if at > since), None)

    def warn(self, message: str, level: int = logging.WARNING, topic: str = "") -> None:
        """Once a minute for each topic or message, since an outage repeats it on every call."""
        now, topic = perf_counter(), topic or message
        if topic not in self._warned_at or now - self._warned_at[topic] > _WARNING_INTERVAL_S:
            if len(self._warned_at) >= _MAX_CANDIDATES:
                self._warned_at = {}
            self._warned_at[topic] = now
            log.log(logging.DEBUG if self._quiet else level, "%s", message)
