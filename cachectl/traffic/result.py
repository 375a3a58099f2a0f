"""What an observation found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cachectl.keynames.kinds import Family
from cachectl.keyspace.classify import Usage
from cachectl.keyspace.sampling import wilson
from cachectl.traffic.activity import Activity, Counts
from cachectl.traffic.departures import Cause
from cachectl.traffic.history import History
from cachectl.traffic.load_times import LoadTime
from cachectl.units import format_percent

Method = Literal["exact", "estimated", "counters", "info"]
NotStored = dict[str, dict[str, int]]  # by the library's family, then by reason, most first
LEAST_OBSERVED_S = 2  # for the signs to mean something
_LEAST_UNEXPLAINED = 20


@dataclass(frozen=True)
class Signs:
    """What MONITOR shows of how an application fills its cache."""

    fills: int = 0  # writes that a miss explains
    repeated_fills: int = 0  # those after the first, for one absence of one key
    unfilled_misses: int = 0
    overwrites: int = 0  # writes that no miss explains
    shared_misses: int = 0  # that another caller's fill answered
    changes: int = 0  # commands that build on the old value, such as INCR
    additions: int = 0  # writes that do not replace a value, such as HSET and SET NX
    stores_if_absent: int = 0  # of those, SET NX
    deletes: int = 0
    not_found_stores: int = 0  # of an empty value, or one such as "null"


class Overlaps(NamedTuple):
    """Misses that came while another caller was loading the key."""

    shared: int
    repeated: int


@dataclass(frozen=True)
class FamilyTraffic:
    family: Family
    reads: int
    misses: int
    reads_per_s: float
    signs: Signs | None = None
    local_hits: int | None = None  # served inside the application's process
    writes: int = 0
    unjudged: int = 0  # reads that are neither hits nor misses, since nothing tells which
    miss_causes: dict[Cause, int] | None = None
    not_stored: dict[str, int] = field(default_factory=dict)  # by reason, as the library counts
    bytes_in: int | None = None
    load_time: LoadTime | None = None  # None if no fill was seen
    loads_per_s: float | None = None  # with `load_time`
    hottest: tuple[tuple[bytes, int], ...] = field(default=(), repr=False)  # reads and writes
    most_missed: tuple[tuple[bytes, int], ...] = field(default=(), repr=False)

    @property
    def hits(self) -> int:
        return self.judged - self.misses

    @property
    def judged(self) -> int:
        return self.reads - self.unjudged

    @property
    def load_s(self) -> float | None:
        return self.load_time.median_s if self.load_time else None

    @property
    def loads_in_flight(self) -> float | None:
        """The mean number under way, by Little's law."""
        return self.load_time.busy_s * (self.loads_per_s or 0) if self.load_time else None

    @property
    def overlaps(self) -> Overlaps:
        signs = self.signs or Signs()
        # A SET NX that found the key there is no fill, but its caller had loaded the value too.
        in_vain = min(max(signs.stores_if_absent - signs.fills, 0), signs.shared_misses)
        return Overlaps(signs.shared_misses - in_vain, signs.repeated_fills + in_vain)

    @property
    def usage(self) -> Usage:
        signs = self.signs or Signs()
        whole_fills = max(signs.fills - signs.additions, 0)
        return Usage(whole_fills, signs.overwrites + signs.additions, signs.changes)

    @property
    def hit_rate(self) -> float | None:
        return self.hits / self.judged if self.judged > self.unjudged else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Wilson's 95% interval. It covers chance, not the errors of the estimated method."""
        if (rate := self.hit_rate) is None:
            return None
        centre, half = wilson(rate, self.judged)
        return max(centre - half, 0), min(centre + half, 1)


def costliest_first(families: Iterable[FamilyTraffic]) -> tuple[FamilyTraffic, ...]:
    """Then the busiest."""
    return tuple(
        sorted(families, key=lambda f: (-(f.loads_in_flight or 0), -f.reads, f.family.pattern))
    )


@dataclass(frozen=True)
class Check:
    """The server's own counters beside what was seen, over the windows that ended cleanly."""

    server_lookups: int = 0
    seen_lookups: int = 0
    server_misses: int = 0
    seen_misses: int = 0
    reads: int = 0  # of those seen, the ones that went to a family
    probes: int = 0  # such as TTL and TYPE
    reads_elsewhere: int = 0  # in other databases

    @property
    def unheard_misses(self) -> int:
        """Those that were not announced, even if every lookup that was not a read missed."""
        others = max(self.server_lookups - self.reads, 0)  # the server does not count every read
        return max(self.server_misses - self.seen_misses - others, 0)

    @property
    def unexplained(self) -> int:
        """Lookups by commands that were not understood."""
        return max(self.server_lookups - self.seen_lookups, 0)


@dataclass(frozen=True)
class Traffic:
    method: Method
    seconds: float  # observed, which can be less than the duration
    families: tuple[FamilyTraffic, ...]  # costliest first
    server_hits: int | None = None  # by INFO, for all databases
    server_misses: int | None = None
    check: Check | None = None
    notes: tuple[str, ...] = ()
    gaps: tuple[str, ...] = ()  # traffic that was not seen
    sampled: bool = False  # whether it had to pause
    interrupted: bool = False
    unannounced: frozenset[str] = frozenset()  # commands whose misses the server does not tell
    not_stored: NotStored = field(default_factory=dict)
    history: History | None = field(default=None, repr=False)  # only for `cold-start`
    # Only for `top`.
    activity: Activity | None = None
    busiest_keys: dict[bytes, Counts] = field(default_factory=dict, repr=False)

    @property
    def server_lookups(self) -> int | None:
        if self.server_hits is None or self.server_misses is None:
            return None
        return self.server_hits + self.server_misses

    @property
    def unseen_share(self) -> float | None:
        """Of the reads, those that are in no family's figures. None if that was not checked."""
        if self.check is None:
            return None
        unexplained = self.check.unexplained
        return unexplained / (unexplained + self.check.reads) if unexplained else 0

    @property
    def mostly_unseen(self) -> str | None:
        """Why, if so."""
        if not self.check or self.check.unexplained < _LEAST_UNEXPLAINED:
            return None
        if (share := self.unseen_share or 0) <= 0.5:
            return None
        return (
            f"{format_percent(share)} of the server's reads could not be assigned to a key family"
        )
