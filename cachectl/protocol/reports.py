"""The counters and settings that each process of the library reports."""

from dataclasses import dataclass, field, fields
from typing import Literal

import msgspec

from cachectl.errors import CacheUsageError
from cachectl.protocol.settings import Settings

BUCKETS_S = (
    *(0.00001, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005),
    *(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0),
)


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
    # The first release's reports lack these.
    encode_errors: int = 0
    unshared_loads: int = 0
    not_stored: dict[str, int] = field(default_factory=dict)  # by `Reason`

    @property
    def hits(self) -> int:
        return self.local_hits + self.redis_hits

    @property
    def hit_rate(self) -> float | None:
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None


COUNTERS = tuple(each.name for each in fields(FamilyStats) if each.type is int)
LATENCIES = tuple(each.name for each in fields(FamilyStats) if each.type is Latency)


@dataclass(frozen=True)
class Stats:
    total: FamilyStats
    families: dict[str, FamilyStats]
    breaker_open: bool
    bus_connected: bool
    pending_invalidations: int
    local_entries: int
    local_bytes: int
    setup_fault: str | None = None  # a wrong password, certificate or ACL that still stands
    tracking: bool = False  # whether every server tells of changes to the keys that have copies


@dataclass(frozen=True)
class ClientReport:
    """Counters only grow. Two reports with one `id` give rates over their `uptime_s`."""

    v: Literal[1]
    id: str
    library_version: str
    uptime_s: float
    settings: Settings
    stats: Stats


def parse_report(raw: bytes) -> ClientReport | None:
    """None for anything but a report in this format version."""
    try:
        return msgspec.json.decode(raw, type=ClientReport)
    except (msgspec.DecodeError, UnicodeDecodeError, CacheUsageError):
        return None
