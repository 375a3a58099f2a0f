"""The expiry forecast as a chart."""

from bisect import bisect_right

from cachectl.keyspace.forecast import Forecast, Span
from cachectl.report.model import CHART_COLUMNS, Chart
from cachectl.units import format_duration, plural

_LANDMARKS_S = (0, 10, 60, 600, 3600, 6 * 3600, 86_400, 7 * 86_400, 30 * 86_400)


def compared(before: Forecast, after: Forecast, after_title: str) -> list[Chart]:
    """Two charts on one scale, zoomed in on the time in which nearly all the keys expire."""
    ends = [second for forecast in (before, after) for second in forecast.bulk_s()]
    if not ends:
        return []
    step_s = (max(ends) - min(ends)) // (CHART_COLUMNS - 4) + 1
    start_s = max(min(ends) - 2 * step_s, 0)
    edges_s = [start_s + step_s * column for column in range(CHART_COLUMNS + 1)]
    ticks = {place: "in " + format_duration(edges_s[place]) for place in range(2, 60, 18)}
    ceiling = max(before.peak_per_s, after.peak_per_s)
    return [
        Chart(
            f"{title}: at most {plural(forecast.peak_per_s, 'expiry', 'expiries')} a second",
            [span.peak_per_s for span in forecast.spans(edges_s)],
            ticks,
            ceiling,
            height=4,
        )
        for title, forecast in (("Before", before), (after_title, after))
    ]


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
