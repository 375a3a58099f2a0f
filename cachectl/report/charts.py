"""Draws a chart with block characters."""

import math

from cachectl.report.model import Chart, Sparklines

_BLOCKS = " ▁▂▃▄▅▆▇█"


def draw(chart: Chart) -> tuple[list[tuple[str, str]], list[str]]:
    """The rows from the top, each as its axis and its columns; then the lines below them."""
    top = chart.ceiling or max(chart.values, default=0) or 1
    margin = len(f"{top:,.0f}")
    # Rounded up, so that anything shows as something.
    eighths = [math.ceil(value / top * chart.height * 8) for value in chart.values]
    rows = []
    for row in reversed(range(chart.height)):
        axis = f"{top:,.0f} ┤" if row == chart.height - 1 else " " * margin + " │"
        rows.append((axis, "".join(_BLOCKS[min(max(n - row * 8, 0), 8)] for n in eighths)))
    baseline, labels = ["─"] * len(eighths), ""
    for place, label in sorted(chart.ticks.items()):
        if place < len(baseline) and (not labels or place > len(labels)):
            baseline[place] = "┬"
            labels = labels.ljust(place) + label
    return rows, [f"{0:>{margin}} └{''.join(baseline)}", " " * (margin + 2) + labels]


def draw_sparklines(block: Sparklines) -> list[tuple[str, str, str]]:
    """Each row's label, line and peak."""
    top = max((max(values, default=0) for _, values in block.rows), default=0) or 1
    return [
        (
            f"  {label:<13}",
            "".join(_BLOCKS[math.ceil(value / top * 8)] if value else "·" for value in values),
            f" {max(values, default=0):,.0f}",
        )
        for label, values in block.rows
    ]
