"""A prometheus-client collector for a cache's statistics."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from cachectl.protocol.reports import BUCKETS_S, COUNTERS, LATENCIES, Stats

_GAUGES = ("breaker_open", "bus_connected", "pending_invalidations", "local_entries", "local_bytes")
_BOUNDS = (*map(str, BUCKETS_S), "+Inf")


class CacheCollector(Collector):
    def __init__(self, stats: Callable[[], Stats], namespace: str) -> None:
        self._stats = stats
        self._namespace = namespace

    def _about(self, field: str, name: str = "") -> tuple[str, str]:
        return f"{self._namespace}_{name or field}", f"Cache {field.replace('_', ' ')}"

    def collect(self) -> Iterator[Metric]:
        return self._metrics(self._stats())

    def _metrics(self, stats: Stats) -> Iterator[Metric]:
        hits = CounterMetricFamily(*self._about("hits"), labels=["family", "tier"])
        for pattern, family in stats.families.items():
            hits.add_metric([pattern, "local"], family.local_hits)
            hits.add_metric([pattern, "redis"], family.redis_hits)
        yield hits
        for field in COUNTERS:
            if not field.endswith("_hits"):
                counter = CounterMetricFamily(*self._about(field), labels=["family"])
                for pattern, family in stats.families.items():
                    counter.add_metric([pattern], getattr(family, field))
                yield counter
        not_stored = CounterMetricFamily(*self._about("not_stored"), labels=["family", "reason"])
        for pattern, family in stats.families.items():
            for reason, count in family.not_stored.items():
                not_stored.add_metric([pattern, reason], count)
        yield not_stored
        for field in LATENCIES:
            about = self._about(field, field.replace("latency", "seconds"))
            histogram = HistogramMetricFamily(*about, labels=["family"])
            for pattern, family in stats.families.items():
                latency = getattr(family, field)
                buckets = list(zip(_BOUNDS, accumulate(latency.counts), strict=True))
                histogram.add_metric([pattern], buckets, latency.total_s)
            yield histogram
        for field in _GAUGES:
            yield GaugeMetricFamily(*self._about(field), value=getattr(stats, field))
        yield GaugeMetricFamily(*self._about("setup_fault"), value=bool(stats.setup_fault))


class TotalsCollector(CacheCollector):
    """For all processes. Without Redis it has no counters: lower ones read as a reset."""

    def __init__(self, totals: Callable[[], tuple[Stats, int] | None], namespace: str) -> None:
        self._totals, self._namespace = totals, namespace

    def describe(self) -> list[Metric]:
        """Or registering it would connect."""
        return []

    def collect(self) -> Iterator[Metric]:
        found = self._totals()
        yield from self._metrics(found[0]) if found else ()
        yield GaugeMetricFamily(*self._about("processes"), value=found[1] if found else 0)
