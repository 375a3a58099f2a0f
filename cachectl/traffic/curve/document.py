"""The curve of hit rate against memory, as blocks of a report and as JSON fields."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict

from cachectl.report.model import CHART_COLUMNS, Block, Chart, Facts, Heading, Paragraph, Table
from cachectl.traffic.curve.result import FACTORS, Curve, Point, little_gain
from cachectl.units import format_duration, format_size, plural


def curve_data(curve: Curve) -> dict[str, object]:
    return {
        "curve": [asdict(point) for point in curve.points],
        "knee": curve.knee and asdict(curve.knee),
        "observed": {
            "from": curve.began.isoformat(),
            "seconds": round(curve.seconds, 3),
            "reads": curve.lookups,
            "notes": curve.notes,
        },
    }


def _size(point: Point) -> str:
    return f"{format_size(point.maxmemory_bytes)} ({point.factor:g}×)"


def verdict(curve: Curve) -> str:
    known, knee = curve.known, curve.knee
    if len(known) < 2:
        return "This observation is not enough to predict the hit rate at other memory sizes."
    if knee:
        return (
            f"Memory beyond {format_size(knee.maxmemory_bytes)} ({knee.factor:g}× today's size) "
            f"gains little. At that size the hit rate is {knee.hit_rate:.1%}. Each doubling from "
            f"there adds under {little_gain(knee.hit_rate or 0) * 100:.2g} percentage points. "
            f"Sizes above {known[-1].factor:g}× were not predicted."
        )
    return (
        f"The hit rate is still rising at {_size(known[-1])}, the largest size predicted. There it "
        f"is {known[-1].hit_rate:.1%}."
    )


def curve_blocks(curve: Curve) -> Iterator[Block]:
    yield Heading("Hit rate against memory")
    yield Paragraph(verdict(curve))
    span = format_duration(round(curve.seconds, 1))
    about = f"Predicted from {plural(curve.lookups, 'read')} in {span}, across all databases."
    yield from (Paragraph(note, "quiet") for note in (about, *curve.notes))
    if len(curve.known) > 1:
        yield _chart(curve)
    if curve.known:
        today = curve.at(1).hit_rate or 0
        columns = ("maxmemory", "Hit rate", "95% range", "Misses, against today")
        yield Table(columns, [_row(point, today) for point in curve.known])
    unknown = (point for point in curve.points if point.reason)
    if rows := [
        (", ".join(f"{point.factor:g}×" for point in alike), f"Not known: {reason}.")
        for reason, alike in itertools.groupby(unknown, key=lambda point: point.reason)
    ]:
        yield Facts(rows)


def _row(point: Point, today: float) -> tuple[str, ...]:
    rate, low, high = point.hit_rate or 0, point.low or 0, point.high or 0
    if point.factor == 1:
        return _size(point), f"{rate:.1%}", "measured", "today"
    misses = f"{(1 - rate) / (1 - today) - 1:+.0%}" if today < 1 else "-"
    return _size(point), f"{rate:.1%}", f"{low * 100:.1f}–{high * 100:.1f}", misses


def _column(factor: float) -> int:
    return round(math.log(factor / FACTORS[0], FACTORS[-1] / FACTORS[0]) * (CHART_COLUMNS - 1))


def _chart(curve: Curve) -> Chart:
    """Only between neighbours that are both known."""
    values = [0.0] * CHART_COLUMNS
    for small, large in itertools.pairwise(curve.points):
        if small.hit_rate is not None and large.hit_rate is not None:
            first, last = _column(small.factor), _column(large.factor)
            step = (large.hit_rate - small.hit_rate) / (last - first)
            for column in range(first, last + 1):
                values[column] = 100 * (small.hit_rate + step * (column - first))
    ticks = {_column(factor): f"{factor:g}×" for factor in FACTORS}
    return Chart("Hit rate in percent, by memory", values, ticks, 100, height=8)
