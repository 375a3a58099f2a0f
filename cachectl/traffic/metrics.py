"""Hit rates as Prometheus metrics, added up over samples."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachectl.keynames import globs
from cachectl.traffic.departures import CAUSES
from cachectl.traffic.result import Traffic

_MOST_FAMILIES = 200
_NAME = "cachectl_hitrate"


class HitRateMetrics(Collector):
    def __init__(self) -> None:
        # Replaced whole, never changed, since another thread serves it.
        self._state: tuple[dict[str, Counter[str]], Counter[str], Traffic | None] = (
            {},
            Counter(),
            None,
        )

    def add(self, traffic: Traffic | None) -> None:
        """None is a sample that failed."""
        families = {pattern: counts.copy() for pattern, counts in self._state[0].items()}
        server = self._state[1].copy()
        for each in traffic.families if traffic else ():
            if each.reads:
                label = _label(each.family.pattern, families)
                counts = families.setdefault(label, Counter())
                counts.update(each.miss_causes or {}, hits=each.hits, misses=each.misses)
        if traffic:
            if traffic.server_hits is not None and traffic.server_misses is not None:
                server.update({"hits": traffic.server_hits, "misses": traffic.server_misses})
            server.update(milliseconds=round(traffic.seconds * 1000))
        self._state = families, server, traffic

    def collect(self) -> Iterator[Metric]:
        families, server, last = self._state
        yield GaugeMetricFamily(f"{_NAME}_up", "Whether the last sample worked", int(bool(last)))
        seconds = server["milliseconds"] / 1000
        yield CounterMetricFamily(f"{_NAME}_observed_seconds", "Time sampled", seconds)
        for event in ("hits", "misses"):
            counter = CounterMetricFamily(f"{_NAME}_{event}", f"Sampled {event}", labels=["family"])
            for pattern, counts in families.items():
                counter.add_metric([pattern], counts[event])
            yield counter
            about = f"The server's own count of {event} during the samples"
            if event in server:
                yield CounterMetricFamily(f"{_NAME}_server_{event}", about, server[event])
        about = "Sampled misses, by why the key was absent"
        causes = CounterMetricFamily(f"{_NAME}_miss_causes", about, labels=["family", "cause"])
        for pattern, counts in families.items():
            for cause in filter(counts.__contains__, CAUSES):
                causes.add_metric([pattern, cause], counts[cause])
        yield causes
        if last and (share := last.unseen_share) is not None:
            about = "The share of the last sample's reads that are in no family"
            yield GaugeMetricFamily(f"{_NAME}_unseen_ratio", about, share)
        if last:
            method = GaugeMetricFamily(f"{_NAME}_method", "Of the last sample", labels=["method"])
            method.add_metric([last.method], 1)
            yield method
            ratio = GaugeMetricFamily(f"{_NAME}_ratio", "Last sample's hit rate", labels=["family"])
            for each in last.families:
                if each.hit_rate is not None and each.family.pattern in families:
                    ratio.add_metric([each.family.pattern], each.hit_rate)
            yield ratio
            yield from _load_metrics(last, families)


def _load_metrics(last: Traffic, known: dict[str, Counter[str]]) -> Iterator[Metric]:
    about = "Last sample's median time from a miss to its fill"
    seconds = GaugeMetricFamily(f"{_NAME}_load_seconds", about, labels=["family"])
    about = "Last sample's mean number of loads running at once"
    in_flight = GaugeMetricFamily(f"{_NAME}_loads_in_flight", about, labels=["family"])
    totals: dict[str, float] = {}
    for each in last.families:
        if each.load_s is not None:
            label = _label(each.family.pattern, known)
            if label not in totals:  # the costliest of those that share it
                seconds.add_metric([label], each.load_s)
            totals[label] = totals.get(label, 0) + (each.loads_in_flight or 0)
    for label, total in totals.items():
        in_flight.add_metric([label], total)
    yield from (seconds, in_flight)


def _label(pattern: str, known: dict[str, Counter[str]]) -> str:
    """A short sample can take a word for a family of its own, where a longer one did not."""
    if pattern in known:
        return pattern
    wider = (each for each in known if each != "*" and globs.covers(each, pattern))
    if "*" not in pattern and (found := max(wider, key=len, default=None)):
        return found
    return pattern if len(known) < _MOST_FAMILIES else "*"
