"""Reads the reports that `cachectl.client` processes publish."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from cachectl.config import DeclaredFamily
from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.keyspace.classify import declared_family, library_family
from cachectl.protocol.names import CLIENTS_KEY
from cachectl.protocol.reports import ClientReport, parse_report
from cachectl.servers.topology import Deployment
from cachectl.traffic.load_times import LoadTime
from cachectl.traffic.result import FamilyTraffic, NotStored, Traffic, costliest_first

MOST_REPORTS = 2000


def read_reports(deployment: Deployment) -> list[ClientReport]:
    """None are found where the keys cannot be read, or their shard is down."""
    try:
        if not deployment.may_hold(CLIENTS_KEY):
            return []
        names = deployment.node_for(CLIENTS_KEY).link.attempt(
            "ZREVRANGE", CLIENTS_KEY, 0, MOST_REPORTS - 1
        )
        if not isinstance(names, list) or not names:
            return []
        raws = (deployment.node_for(name).link.attempt("GET", name) for name in names)
        reports = (parse_report(raw) for raw in raws if isinstance(raw, bytes))
        return [_with_whole_names(report) for report in reports if report]
    except CannotFinish:
        return []


def _with_whole_names(report: ClientReport) -> ClientReport:
    """A process names its families without its prefix, and the server's keys have it."""
    prefix, stats = report.settings.prefix, report.stats
    families = {prefix + pattern: each for pattern, each in stats.families.items()}
    return replace(report, stats=replace(stats, families=families))


def not_stored(now: Sequence[ClientReport], earlier: Sequence[ClientReport]) -> NotStored:
    """Since each process's `earlier` report; or since it began, if it has made no new one."""
    by_id = {report.id: report for report in earlier}
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for report in now:
        before = by_id.get(report.id)
        old = before.stats.families if before and before.uptime_s < report.uptime_s else {}
        for pattern, stats in report.stats.families.items():
            counts = Counter(stats.not_stored)
            totals[pattern] += (
                counts - Counter(old[pattern].not_stored) if pattern in old else counts
            )
    return {pattern: dict(counts.most_common()) for pattern, counts in totals.items() if counts}


def with_reasons(traffic: Traffic, reasons: NotStored) -> Traffic:
    """The library and the observer can group the same keys more or less widely."""

    def of(pattern: str) -> dict[str, int]:
        if pattern in reasons or traffic.method == "counters":
            return reasons.get(pattern, {})
        total: Counter[str] = Counter()
        for each, counts in reasons.items():
            if globs.covers(each, pattern) or globs.covers(pattern, each):
                total.update(counts)
        return dict(total.most_common())

    families = (replace(each, not_stored=of(each.family.pattern)) for each in traffic.families)
    return replace(traffic, families=tuple(families), not_stored=reasons)


def counted(
    now: Sequence[ClientReport],
    earlier: Sequence[ClientReport],
    declared: Sequence[DeclaredFamily],
) -> tuple[FamilyTraffic, ...]:
    """What each process has counted since its `earlier` report, or else since it began."""
    by_id = {report.id: report for report in earlier}
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    rates: dict[str, float] = defaultdict(float)
    load_rates: dict[str, float] = defaultdict(float)
    loading_s: dict[str, float] = defaultdict(float)
    for report in now:
        before = by_id.get(report.id)
        seconds = report.uptime_s - (before.uptime_s if before else 0)
        for pattern, stats in report.stats.families.items() if seconds > 0 else ():
            old = before.stats.families.get(pattern) if before else None
            change = {
                name: getattr(stats, name) - (getattr(old, name) if old else 0)
                for name in ("hits", "misses", "local_hits")
            }
            totals[pattern].update(change)
            rates[pattern] += (change["hits"] + change["misses"]) / seconds
            loads = sum(stats.load_latency.counts) - (sum(old.load_latency.counts) if old else 0)
            totals[pattern]["loads"] += loads
            load_rates[pattern] += loads / seconds
            loading_s[pattern] += stats.load_latency.total_s - (
                old.load_latency.total_s if old else 0
            )
    found = []
    for pattern, counts in totals.items():
        kind = next((each.kind for each in declared if globs.covers(each.pattern, pattern)), None)
        family = declared_family(DeclaredFamily(pattern, kind)) if kind else library_family(pattern)
        if reads := counts["hits"] + counts["misses"]:
            misses, local = counts["misses"], counts["local_hits"]
            each = FamilyTraffic(family, reads, misses, rates[pattern], local_hits=local)
            if counts["loads"] > 0:  # its buckets are too wide for a median
                mean_s = loading_s[pattern] / counts["loads"]
                time = LoadTime(mean_s, mean_s)
                each = replace(each, load_time=time, loads_per_s=load_rates[pattern])
            found.append(each)
    return costliest_first(found)
