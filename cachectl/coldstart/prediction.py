"""The loads today, after a flush and in an outage, by family and in all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from cachectl.coldstart.limit import LoadLimit
from cachectl.coldstart.replay import replay
from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.traffic.history import KeyHistory
from cachectl.traffic.load_times import LoadTime
from cachectl.traffic.result import FamilyTraffic, Traffic

Basis = Literal["traffic", "library", "option", "assumed"]
WARM_WITHIN = 0.05  # of today's hit rate
_STEADY_S = 3  # over which it is judged, so that one lucky second does not pass for warm
_ENOUGH_OVERLAPS = 3
_MOST_UNTIMED = 0.01  # of the reads, for an all-clear


@dataclass(frozen=True)
class LoadLevel:
    loads_per_s: float
    in_flight: float | None  # None where no load time is known


@dataclass(frozen=True)
class Assumptions:
    """What the traffic may not show."""

    load_s: float | None = None  # for the families that had no fill
    shared: bool | None = None
    # By the library's own counters: since each process began, and while we watched.
    published: Sequence[FamilyTraffic] = ()
    published_meanwhile: Sequence[FamilyTraffic] = ()
    library_locks: bool = False


@dataclass(frozen=True)
class FamilyPrediction:
    traffic: FamilyTraffic
    time: LoadTime | None
    time_basis: Basis | None
    repeating: float  # the share of callers that load a key which another is loading
    repeating_basis: Basis
    today: LoadLevel
    outage: LoadLevel
    after_flush: list[LoadLevel]
    keys: dict[bytes, KeyHistory]

    @property
    def pattern(self) -> str:
        return self.traffic.family.pattern

    @property
    def peak(self) -> LoadLevel:
        return peak_of(self.after_flush)


@dataclass(frozen=True)
class Prediction:
    traffic: Traffic
    families: list[FamilyPrediction]  # costliest in an outage first
    left_out: list[FamilyTraffic]  # they hold state, which no load brings back
    limit: LoadLimit | None
    key_sample: float  # the share of the less busy keys that was followed
    today: LoadLevel
    outage: LoadLevel
    after_flush: list[LoadLevel]

    @property
    def untimed(self) -> list[FamilyPrediction]:
        return [each for each in self.families if each.time is None]

    @property
    def untimed_share(self) -> float:
        return sum(each.outage.loads_per_s for each in self.untimed) / self.outage.loads_per_s

    @property
    def doubt(self) -> str | None:
        """Why the truth may be far worse."""
        if self.untimed_share > _MOST_UNTIMED:
            return "some families' load times are not known"
        if self.traffic.gaps:
            return self.traffic.gaps[0]
        return self.traffic.mostly_unseen

    def is_over(self, demand: LoadLevel) -> bool:
        return self.limit is not None and (demand.in_flight or 0) > self.limit.loads

    @property
    def over_limit(self) -> bool | None:
        if any(map(self.is_over, [self.outage, *self.after_flush])):
            return True
        return None if self.limit is None or self.doubt else False

    @property
    def warm_after_s(self) -> int | None:
        """None if that is later than the observation reaches."""
        allowed = self.today.loads_per_s + WARM_WITHIN * self.outage.loads_per_s
        loads = [each.loads_per_s for each in self.after_flush]
        span = min(_STEADY_S, len(loads))
        for second in range(len(loads) - span + 1):
            if loads[second] <= allowed and sum(loads[second : second + span]) <= allowed * span:
                return second
        return None


def peak_of(seconds: Sequence[LoadLevel]) -> LoadLevel:
    return max(seconds, key=lambda each: (each.in_flight or 0, each.loads_per_s))


def predict(traffic: Traffic, assumptions: Assumptions, limit: LoadLimit | None) -> Prediction:
    if (history := traffic.history) is None:
        raise CannotFinish("cannot tell without seeing each read", " ".join(traffic.notes[:1]))
    if traffic.seconds < 1:
        why = " ".join(traffic.notes[:1]) if traffic.sampled else ""
        raise CannotFinish(
            "cannot tell from less than a second of traffic",
            f"{why} Give a longer --duration.".strip(),
        )
    keys, families, left_out = history.by_family(), [], []
    for each in traffic.families:
        if each.reads and (each.load_time or not each.family.role.marked):
            own = keys.get(each.family.pattern, {})
            families.append(_family(each, own, traffic.seconds, assumptions))
        elif each.reads:
            left_out.append(each)
    if not families:
        raise CannotFinish(
            "cannot tell, since no cache key was read",
            "Run it while the application has its usual traffic. -n chooses the database.",
        )
    families.sort(key=lambda each: (-(each.outage.in_flight or 0), -each.outage.loads_per_s))
    return Prediction(
        traffic,
        families,
        left_out,
        limit,
        1 / history.weight,
        _total(each.today for each in families),
        _total(each.outage for each in families),
        list(map(_total, zip(*(each.after_flush for each in families), strict=True))),
    )


def _total(demands: Iterable[LoadLevel]) -> LoadLevel:
    parts = list(demands)
    known = [each.in_flight for each in parts if each.in_flight is not None]
    return LoadLevel(sum(each.loads_per_s for each in parts), sum(known) if known else None)


def _family(
    traffic: FamilyTraffic, keys: dict[bytes, KeyHistory], seconds: float, given: Assumptions
) -> FamilyPrediction:
    published = _published_as(traffic, given.published)
    time, time_basis = _load_time(traffic, published, given)
    repeating, repeating_basis = _repeating(traffic, published, given)
    replayed = replay(keys.values(), seconds, time, repeating)

    def steady(loads_per_s: float) -> LoadLevel:
        return LoadLevel(loads_per_s, loads_per_s * time.busy_s if time else None)

    # In an outage the library keeps no copies, so their hits become loads too.
    in_process_per_s = sum(
        each.reads_per_s * (each.local_hits or 0) / each.reads
        for each in given.published_meanwhile
        if globs.covers(traffic.family.pattern, each.family.pattern)
    )
    return FamilyPrediction(
        traffic,
        time,
        time_basis,
        repeating,
        repeating_basis,
        steady(max(traffic.misses - traffic.overlaps.shared, 0) / seconds),
        steady(traffic.reads_per_s + in_process_per_s),
        [
            LoadLevel(loads, in_flight if time else None)
            for loads, in_flight in zip(replayed.loads, replayed.in_flight, strict=True)
        ],
        keys,
    )


def _published_as(
    traffic: FamilyTraffic, published: Sequence[FamilyTraffic]
) -> FamilyTraffic | None:
    """The library and the observer can group the same keys more or less widely."""
    ours = traffic.family.pattern
    for each in sorted(published, key=lambda each: each.family.pattern != ours):
        theirs = each.family.pattern
        if theirs != "*" and (globs.covers(theirs, ours) or globs.covers(ours, theirs)):
            return each
    return None


def _load_time(
    traffic: FamilyTraffic, published: FamilyTraffic | None, given: Assumptions
) -> tuple[LoadTime | None, Basis | None]:
    if traffic.load_time:
        return traffic.load_time, "traffic"
    if published and published.load_time:
        return published.load_time, "library"
    if given.load_s:
        return LoadTime(given.load_s, given.load_s), "option"
    return None, None


def _repeating(
    traffic: FamilyTraffic, published: FamilyTraffic | None, given: Assumptions
) -> tuple[float, Basis]:
    if given.shared is not None:
        return (0 if given.shared else 1), "option"
    if (overlaps := sum(traffic.overlaps)) >= _ENOUGH_OVERLAPS:
        return traffic.overlaps.repeated / overlaps, "traffic"
    if published and given.library_locks:
        return 0, "library"
    return 1, "assumed"
