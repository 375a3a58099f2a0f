"""The runs as a document, as JSON data and as an HdrHistogram log."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby

from cachectl.report.model import Bars, Block, Document, Heading, Paragraph, Sparklines, Table
from cachectl.stampede.result import PERCENTILES, Run
from cachectl.units import format_duration, plural

_COLUMNS = 52


def breaches(runs: Sequence[Run], max_calls: int | None, max_p99_s: float | None) -> list[str]:
    found = []
    for run in runs:
        name = run.name
        if run.errors and (max_calls is not None or max_p99_s is not None):
            # Or a pool that turns most callers away would pass more easily than one that copes.
            found.append(f"{name}: {plural(run.errors.total(), 'request')} failed")
        if max_calls is not None and run.origin_calls is None:
            found.append(f"{name}: its origin calls could not be counted")
        elif max_calls is not None and run.origin_calls and run.origin_calls > max_calls:
            found.append(f"{name}: {plural(run.origin_calls, 'origin call')}, over {max_calls:,}")
        if max_p99_s is not None and run.latency_ms["p99"] > max_p99_s * 1000:
            p99 = milliseconds(run.latency_ms["p99"])
            found.append(f"{name}: a p99 of {p99} ms, over {format_duration(max_p99_s)}")
        elif max_p99_s is not None and run.unfinished > run.requests / 100:
            found.append(f"{name}: {plural(run.unfinished, 'request')} never finished")
    return found


def runs_data(runs: Sequence[Run]) -> list[dict[str, object]]:
    return [
        {
            "scenario": run.scenario.name,
            "strategy": run.strategy,
            "requests": run.requests,
            "origin_calls": run.origin_calls,
            "peak_concurrent_origin_calls": run.peak_concurrent,
            "errors": run.errors.total(),
            "errors_by_type": run.errors,
            "unfinished": run.unfinished,
            "stale_reads": run.stale_reads,
            "misses": run.misses,
            "expiries": run.expiries,
            "loads_per_expiry": run.loads_per_expiry,
            "latency_ms": run.latency_ms,
            "offered_per_second": run.offered_per_s,
            "achieved_per_second": run.achieved_per_s,
            "fell_behind": run.fell_behind,
            "origin_load": None
            if run.load is None
            else {
                "seconds": round(_span_s([run]), 3),
                "concurrent_calls": run.timeline(_span_s([run]), _COLUMNS),
            },
        }
        for run in runs
    ]


def _span_s(runs: Sequence[Run]) -> float:
    return max(max(run.scenario.duration_s, run.load[-1][0] if run.load else 0.001) for run in runs)


def milliseconds(ms: float) -> str:
    return f"{ms:,.{1 if ms < 100 else 0}f}"


def counts(*numbers: float | None) -> Iterator[str]:
    return ("-" if number is None else f"{number:,.0f}" for number in numbers)


def _table(runs: Sequence[Run], columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """A scenario is named on its first row alone."""
    names = [run.scenario.name for run in runs]
    if all(run.load is None for run in runs):
        return Table(
            ("Scenario", *columns), [(n, *row) for n, row in zip(names, rows, strict=True)]
        )
    labelled = [
        ("" if place and name == names[place - 1] else name, run.strategy, *row)
        for place, (name, run, row) in enumerate(zip(names, runs, rows, strict=True))
    ]
    return Table(("Scenario", "Strategy", *columns), labelled, 2)


def runs_document(runs: Sequence[Run], where: str, setup: str, failed: Sequence[str]) -> Document:
    verdict: list[tuple[str, ...]] = [
        (
            *counts(run.requests, run.origin_calls, run.peak_concurrent),
            milliseconds(run.latency_ms["p99"]),
            *counts(run.errors.total(), run.stale_reads),
        )
        for run in runs
    ]
    blocks = [
        Paragraph(setup, "quiet"),
        _table(runs, ("Requests", "Origin calls", "Peak", "p99 ms", "Errors", "Stale"), verdict),
        *remarks(runs, failed),
        Heading("Concurrent calls to the origin (the database), including queued calls"),
        *timelines(runs),
        *latency_blocks(runs),
    ]
    return Document(f"Stampede test on {where}", blocks)


def latency_blocks(runs: Sequence[Run]) -> Iterator[Block]:
    details: list[tuple[str, ...]] = [
        (
            *(milliseconds(run.latency_ms[name]) for name in PERCENTILES if name != "p99"),
            *counts(run.offered_per_s, run.achieved_per_s),
        )
        for run in runs
    ]
    yield Heading("Latency in ms from each request's planned start, and requests a second")
    yield from latency_bars(runs)
    yield _table(runs, ("p50", "p95", "p99.9", "Max", "Offered", "Achieved"), details)


def remarks(runs: Sequence[Run], failed: Sequence[str]) -> Iterator[Block]:
    yield from (Paragraph(f"Gate failed. {each}.", "critical") for each in failed)
    if per_expiry := [f"{r.strategy} {r.loads_per_expiry:.1f}" for r in runs if r.expiries]:
        yield Paragraph(f"Loads for each expiry: {', '.join(per_expiry)}.")
    for run in runs:
        name = run.name
        if run.errors:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in run.errors.most_common())
            yield Paragraph(f"Errors in {name}: {kinds}.")
        if run.unfinished:
            text = (
                f"{plural(run.unfinished, 'request')} never finished, and are left out of the "
                "latencies"
            )
            yield Paragraph(f"In {name}, {text}.", "warning")
    if behind := [run for run in runs if run.fell_behind]:
        names = ", ".join(run.name for run in behind)
        late = milliseconds(max(run.lateness_p99_ms for run in behind))
        yield Paragraph(
            f"The load generator fell behind, by up to {late} ms, in {names}. The latencies of "
            "those runs include that delay. Lower --rate or free some CPU.",
            "warning",
        )


def timelines(runs: Sequence[Run]) -> Iterator[Block]:
    for scenario, same in groupby(runs, key=lambda run: run.scenario):
        group = list(same)
        span_s = _span_s(group)
        rows = [(run.strategy, run.timeline(span_s, _COLUMNS)) for run in group]
        yield Sparklines(f"{scenario.name}, {format_duration(span_s)}: {scenario.story}", rows)


def latency_bars(runs: Sequence[Run]) -> Iterator[Bars]:
    for scenario, same in groupby(runs, key=lambda run: run.scenario.name):
        rows = [
            (
                f"{run.strategy}, {name}",
                run.latency_ms[name],
                f"{milliseconds(run.latency_ms[name])} ms",
            )
            for run in same
            for name in ("p50", "p95", "p99")
        ]
        yield Bars(f"Latency percentiles in {scenario}", rows)


def hdr_log(runs: Sequence[Run]) -> str:
    """One tagged interval a run, in microseconds."""
    lines = [
        "#[Histogram log format version 1.3]",
        f"#[StartTime: {time.time():.3f} (seconds since epoch)]",
        "#[Values are microseconds; Interval_Max is milliseconds]",
        '"StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram"',
    ]
    at_s = 0.0
    for run in runs:
        length_s, tag = _span_s([run]), f"Tag={run.scenario.name}/{run.strategy}"
        figures = f"{at_s:.3f},{length_s:.3f},{run.latency_ms['max']:.3f}"
        lines.append(f"{tag},{figures},{run.histogram.decode()}")
        at_s += length_s
    return "\n".join(lines) + "\n"
