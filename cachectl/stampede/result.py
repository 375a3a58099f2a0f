"""One run's figures, from its workers' reports and the origin's own records."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from hdrh.histogram import HdrHistogram

from cachectl.stampede.messages import HISTOGRAM, Report
from cachectl.stampede.origin import Visit
from cachectl.stampede.scenarios import Scenario
from cachectl.stampede.schedule import FIRST_ABSENT, REPEATED_ABSENT

PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "p999": 99.9, "max": 100}
_LATE_MS = 25


@dataclass(frozen=True)
class Run:
    """What is None cannot be seen from outside an HTTP service."""

    scenario: Scenario
    strategy: str
    requests: int
    origin_calls: int | None
    errors: Counter[str]
    unfinished: int
    stale_reads: int | None
    misses: int | None  # callers that had to wait for a load, or were turned away by a filter
    latency_ms: dict[str, float]
    histogram: bytes = field(repr=False)
    lateness_p99_ms: float
    achieved_per_s: float | None
    repeated_absent_calls: int
    expiries: int | None  # of the hot key
    # From when, how many calls were at the origin.
    load: list[tuple[float, int]] | None = field(repr=False)

    @property
    def name(self) -> str:
        return self.scenario.name + (f" with {self.strategy}" if self.load is not None else "")

    @property
    def offered_per_s(self) -> float | None:
        return self.requests / self.scenario.duration_s if self.scenario.duration_s else None

    @property
    def peak_concurrent(self) -> int | None:
        return None if self.load is None else max((calls for _, calls in self.load), default=0)

    @property
    def fell_behind(self) -> bool:
        """Callers that all start at once cannot all be first, so `cold` is never behind."""
        return bool(self.scenario.duration_s) and self.lateness_p99_ms > _LATE_MS

    @property
    def loads_per_expiry(self) -> float | None:
        return (self.origin_calls or 0) / self.expiries if self.expiries else None

    def timeline(self, span_s: float, columns: int) -> list[int]:
        """The most calls at the origin at once, in each of `columns` slices of `span_s`."""
        peaks = [0] * columns
        for (start_s, calls), (end_s, _) in pairwise(self.load or ()):
            first, last = (
                min(max(int(s / span_s * columns), 0), columns - 1) for s in (start_s, end_s)
            )
            for column in range(first, last + 1):
                peaks[column] = max(peaks[column], calls)
        return peaks


def _merged(encoded: list[bytes]) -> HdrHistogram:
    histogram = HdrHistogram(*HISTOGRAM)
    for each in encoded:
        histogram.decode_and_add(each)
    return histogram


def conclude(
    scenario: Scenario,
    strategy: str,
    requests: int,
    start_at: float,
    reports: list[Report],
    visits: list[Visit],
) -> Run:
    latency = _merged([report.latency for report in reports])
    lateness = _merged([report.lateness for report in reports])
    finished = sum(report.finished for report in reports)
    served = [visit for visit in visits if visit.served]
    evicted_at = {id_: at for report in reports for id_, at in report.evicted_at.items()}
    changes = sorted([(v.arrived_at, 1) for v in visits] + [(v.left_at, -1) for v in visits])
    took_s = max(scenario.duration_s, *(report.last_start_at - start_at for report in reports))
    return Run(
        scenario,
        strategy,
        requests,
        origin_calls=len(served),
        errors=sum((report.errors for report in reports), Counter[str]()),
        unfinished=requests - finished,
        stale_reads=sum(
            began_at > evicted_at.get(id_, began_at)
            for report in reports
            for id_, times in report.old_reads_at.items()
            for began_at in times
        ),
        misses=sum(report.misses for report in reports),
        latency_ms={n: latency.get_value_at_percentile(p) / 1000 for n, p in PERCENTILES.items()},
        histogram=latency.encode(),
        lateness_p99_ms=lateness.get_value_at_percentile(99) / 1000,
        achieved_per_s=finished / took_s if scenario.duration_s else None,
        repeated_absent_calls=sum(0 <= v.id - FIRST_ABSENT < REPEATED_ABSENT for v in served),
        expiries=_waves(served, scenario.ttl_s / 10) if scenario.name == "expiry" else None,
        load=list(
            zip(
                (at - start_at for at, _ in changes),
                accumulate(step for _, step in changes),
                strict=True,
            )
        ),
    )


def _waves(visits: list[Visit], quiet_s: float) -> int:
    """Bunches of loads with a quiet time between them: one for each expiry."""
    waves, busy_until = 0, float("-inf")
    for visit in sorted(visits, key=lambda visit: visit.arrived_at):
        waves += visit.arrived_at > busy_until + quiet_s
        busy_until = max(busy_until, visit.left_at)
    return waves
