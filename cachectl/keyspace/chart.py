"""The expiry forecast as a chart."""

from bisect import bisect_right

from cachectl.keyspace.forecast import Span
from cachectl.report.model import Chart
from cachectl.units import format_duration

_LANDMARKS_S = (0, 10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400)


def log_chart(spans: list[Span], cliff_seconds: list[int]) -> Chart:
    starts = [span.from_s for span in spans]
    ticks = {
        bisect_right(starts, second) - 1: format_duration(second) if second else "now"
        for second in _LANDMARKS_S
        if second < spans[-1].to_s
    }
    return Chart(
        "Keys expiring in the busiest second, by time from now",
        [span.peak_per_s for span in spans],
        ticks,
        alarming=frozenset(bisect_right(starts, second) - 1 for second in cliff_seconds),
    )
