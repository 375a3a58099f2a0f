"""The latest outcome of each check, as Prometheus metrics."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachectl.stale.inspection import Staleness

_FIGURES: dict[str, tuple[str, Callable[[Staleness], float | None]]] = {
    "ratio": ("The stale share of the entries that were compared", lambda each: each.share),
    "ratio_high": (
        "The top of the stale share's 95% interval",
        lambda each: (each.interval or (0, None))[1],
    ),
    "sampled": ("Entries that were read", lambda each: each.sampled),
    "entries": ("Entries that were stale", lambda each: each.stale),
    "unknown": ("Entries that could not be compared", lambda each: each.unknown.total()),
    "unseen_fields": (
        "Fields that mostly could not be compared",
        lambda each: len(each.unseen_fields),
    ),
}


class StaleMetrics(Collector):
    def __init__(self, names: Sequence[str]) -> None:
        self.latest: dict[str, Staleness | None] = dict.fromkeys(names)  # None if it failed
        self.checked_share: float | None = None  # of all keys, where the checks were discovered

    def collect(self) -> Iterator[Metric]:
        latest = dict(self.latest)
        up = GaugeMetricFamily(
            "cachectl_stale_up", "Whether the last check worked", labels=["check"]
        )
        for name, outcome in latest.items():
            up.add_metric([name], bool(outcome and not outcome.failure))
        yield up
        checked = GaugeMetricFamily(
            "cachectl_stale_checked_ratio", "The share of all keys that discovered checks cover"
        )
        if self.checked_share is not None:
            checked.add_metric([], self.checked_share)
        yield checked
        for figure, (meaning, value_of) in _FIGURES.items():
            gauge = GaugeMetricFamily(f"cachectl_stale_{figure}", meaning, labels=["check"])
            for name, outcome in latest.items():
                if outcome and (value := value_of(outcome)) is not None:
                    gauge.add_metric([name], value)
            yield gauge
