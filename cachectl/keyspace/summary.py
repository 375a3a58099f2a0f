"""What a survey found. Counts are scaled to the whole keyspace when it was sampled."""

import builtins
import math
from dataclasses import dataclass, field

import numpy as np

from cachectl.keynames.kinds import Family
from cachectl.keyspace.forecast import Cliff, Forecast, Integers
from cachectl.keyspace.sampling import smallest_seen, wilson

SAME_MOMENT_MS = 2000  # a value is made before it is sent, and Symfony counts whole seconds
MOST_EXPIRING_STRINGS = 300


@dataclass(frozen=True)
class Percentiles:
    min: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class InnerExpiry:
    """Of an even sample of a family's keys, those whose values hold an expiry."""

    format: str
    sampled: int
    deadlines_ms: tuple[int, ...]  # Redis's
    inner_ms: tuple[int, ...]

    @property
    def lags_ms(self) -> Integers:
        """How long each key stays in Redis after its readers have begun to miss."""
        return np.maximum(np.subtract(self.deadlines_ms, self.inner_ms, dtype=np.int64), 0)

    @property
    def lags(self) -> bool:
        """Whether Redis's deadlines misplace any key's misses."""
        return bool(self.lags_ms.max() > SAME_MOMENT_MS)


@dataclass(frozen=True)
class FamilySummary:
    family: Family
    keys: int
    examined: int
    bytes: int | None = None  # None where the server does not give sizes
    without_ttl: int = 0
    bytes_without_ttl: int | None = None
    types: dict[str, int] = field(default_factory=dict)
    ttl_s: Percentiles | None = None
    idle_s: Percentiles | None = None
    examples_with_ttl: tuple["ExaminedKey", ...] = ()
    examples_without_ttl: tuple["ExaminedKey", ...] = ()
    expiring_strings: tuple[builtins.bytes, ...] = field(default=(), repr=False)  # more, by name
    # What `inspection` adds.
    library_entries: bool = False
    fields_expire: bool | None = False  # of its hashes that have no TTL; None if it is not known
    ttl_given: bool = False  # by rejitter
    # What `inner_expiry` adds.
    inner_expiry: InnerExpiry | None = None
    values_problem: str | None = None  # why its values could not be looked at

    @property
    def pattern(self) -> str:
        return self.family.pattern

    @property
    def examples(self) -> tuple["ExaminedKey", ...]:
        return (*self.examples_without_ttl, *self.examples_with_ttl)

    @property
    def lasting(self) -> int:
        """How many of its keys never expire."""
        return 0 if self.fields_expire else self.without_ttl


@dataclass(frozen=True)
class ExaminedKey:
    name: bytes = field(repr=False)  # raw; reports show `masking.mask(name, pattern)`
    pattern: str = ""
    type: str = "string"
    bytes: int | None = None
    frequency: int | None = None  # the logarithmic LFU counter


@dataclass(frozen=True, eq=False)
class ExpirySample:
    """An even sample of the keys with a TTL, to tell whose keys a cliff is made of."""

    seconds: Integers
    families: Integers  # places in `Keyspace.families`

    def shares(self, cliff: Cliff) -> dict[int, float]:
        inside = self.families[(self.seconds >= cliff.start_s) & (self.seconds <= cliff.end_s)]
        places, counts = np.unique(inside, return_counts=True)
        return dict(zip(places.tolist(), (counts / max(len(inside), 1)).tolist(), strict=True))


@dataclass(frozen=True)
class Keyspace:
    keys: int
    examined: int
    complete: bool
    families: tuple[FamilySummary, ...]  # biggest first
    forecast: Forecast
    expiry_sample: ExpirySample
    biggest: tuple[ExaminedKey, ...] = ()
    hottest: tuple[ExaminedKey, ...] = ()
    weight: float = 1.0  # keys that each examined one stands for
    skipped: dict[str, int] = field(default_factory=dict)  # vanished, denied, refused
    gaps: tuple[str, ...] = ()  # why keys that should have been examined were not
    missing: dict[str, str] = field(default_factory=dict)  # sizes, types, idle: why there are none
    interrupted: bool = False
    failure: str | None = None  # why the walk could not finish

    @property
    def unseen_share(self) -> float:
        """Of the keys that the walk met, those that the server would not show."""
        unseen = sum(self.skipped.get(why, 0) for why in ("denied", "moved", "refused"))
        return unseen / (unseen + self.examined) if unseen else 0

    @property
    def mostly_unseen(self) -> str | None:
        """Why, if so."""
        if self.unseen_share <= 0.5:
            return None
        return f"most keys were not examined: {'; '.join(self.gaps)}"

    def margin(self, estimate: float) -> int:
        """Half the 95% interval of an estimated number of keys, by Wilson's method."""
        if self.weight <= 1 or not self.examined:
            return 0
        n = self.examined
        _, half = wilson(min(estimate / self.weight / n, 1), n)
        return math.ceil(half * n * self.weight * math.sqrt(1 - 1 / self.weight))

    @property
    def smallest_seen(self) -> int:
        return smallest_seen(self.weight)
