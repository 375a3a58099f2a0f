"""A prediction as a document and as JSON data."""

import math
from collections.abc import Iterator, Sequence

from cachectl.coldstart.prediction import (
    WARM_WITHIN,
    FamilyPrediction,
    LoadLevel,
    Prediction,
    peak_of,
)
from cachectl.report.model import (
    CHART_COLUMNS,
    Block,
    Chart,
    Code,
    Document,
    Facts,
    Paragraph,
    Sparklines,
    Table,
)
from cachectl.traffic.document import left_out
from cachectl.units import format_duration, format_number, format_percent, plural

_MOST_FAMILIES, _MOST_DRAWN, _MOST_NAMED = 15, 5, 4
_SPARKLINE_COLUMNS = 40


def _demand_data(demand: LoadLevel) -> dict[str, float | None]:
    in_flight = None if demand.in_flight is None else round(demand.in_flight, 4)
    return {"loads": round(demand.loads_per_s, 2), "loads_in_flight": in_flight}


def _cases_data(subject: Prediction | FamilyPrediction) -> dict[str, object]:
    return {
        "today": _demand_data(subject.today),
        "outage": _demand_data(subject.outage),
        "after_flush": [
            {"second": second, **_demand_data(each)}
            for second, each in enumerate(subject.after_flush)
        ],
    }


def prediction_data(prediction: Prediction) -> dict[str, object]:
    limit, traffic = prediction.limit, prediction.traffic
    return {
        "command": "cold-start",
        "method": traffic.method,
        "seconds": round(traffic.seconds, 3),
        "paused": traffic.sampled,
        "key_sample": prediction.key_sample,
        "limit": limit and limit.loads,
        "limit_source": limit and limit.source,
        "over_limit": prediction.over_limit,
        "warm_after_seconds": prediction.warm_after_s,
        "untimed_share": round(prediction.untimed_share, 4),
        **_cases_data(prediction),
        "families": [
            {
                "pattern": each.pattern,
                "kind": each.traffic.family.kind,
                "reads_per_second": round(each.traffic.reads_per_s, 2),
                "load_seconds": each.time and round(each.time.median_s, 6),
                "load_seconds_from": each.time_basis,
                "shared_loads": round(1 - each.repeating, 3),
                "shared_loads_from": each.repeating_basis,
                **_cases_data(each),
            }
            for each in prediction.families
        ],
        "left_out": [each.family.pattern for each in prediction.left_out],
        "notes": [*_warnings(prediction), *_notes(prediction)],
    }


def prediction_document(
    prediction: Prediction, where: str, advice: str, fix: Sequence[str]
) -> Document:
    limit, peak = prediction.limit, peak_of(prediction.after_flush)
    facts = [
        ("Today", _in_words(prediction.today)),
        ("After a flush", f"{_in_words(peak)}, in the worst second"),
        ("In an outage", _in_words(prediction.outage)),
        ("Limit", f"{limit.loads:,}, {limit.meaning}" if limit else "None; give --dsn or --limit"),
        ("Warm after", _warming_up(prediction)),
    ]
    columns = ("Family", "Reads/s", "Load time", "Today", "Flush", "Outage")
    blocks: list[Block] = [
        _headline(prediction),
        *(Paragraph(text, "warning") for text in _warnings(prediction)),
        Facts(facts),
        *_charts(prediction),
        Paragraph("Database loads running at once, by family:", "quiet"),
        Table(columns, list(map(_row, prediction.families[:_MOST_FAMILIES]))),
    ]
    if (more := len(prediction.families) - _MOST_FAMILIES) > 0:
        blocks.append(Paragraph(f"--format json lists {more} more.", "quiet"))
    blocks += (Paragraph(text, "quiet") for text in _notes(prediction))
    if fix:
        blocks += [Paragraph(advice), Code(fix)]
    if prediction.is_over(prediction.outage):
        text = (
            "Warming does not help in an outage: limit how many database loads each process runs "
            "at once."
        )
        blocks.append(Paragraph(text))
    return Document(f"A cold start of {where}", blocks)


def _in_words(demand: LoadLevel) -> str:
    loads = f"{format_number(demand.loads_per_s)} loads a second"
    if demand.in_flight is None:
        return loads
    return f"{loads}, {format_number(demand.in_flight)} running at once"


def _headline(prediction: Prediction) -> Paragraph:
    limit, outage = prediction.limit, prediction.outage
    if limit is None:
        return Paragraph(f"With Redis gone, the database would get {_in_words(outage)}.")
    allowed = f"the limit of {plural(limit.loads, 'load')} at once"
    over = [s for s, each in enumerate(prediction.after_flush) if prediction.is_over(each)]
    if over:
        lasting = format_duration(over[-1] + 1)
        if over[-1] + 1 == len(prediction.after_flush):
            lasting += " or more"
        also = ", and so would an outage" if prediction.is_over(outage) else ""
        return Paragraph(f"A flush would exceed {allowed} for {lasting}{also}.", "critical")
    if prediction.is_over(outage):
        return Paragraph(f"An outage would exceed {allowed}.", "critical")
    if prediction.doubt:
        text = f"Cannot tell whether {allowed} would hold: {prediction.doubt}."
        return Paragraph(text, "warning")
    return Paragraph(f"A flush and an outage would both stay within {allowed}.", "good")


def _warming_up(prediction: Prediction) -> str:
    points = f"within {WARM_WITHIN * 100:.0f} percentage points of today's"
    if (seconds := prediction.warm_after_s) is not None:
        return f"{format_duration(seconds)}, when the hit rate is {points}"
    observed = format_duration(len(prediction.after_flush))
    return f"Over {observed}; a longer --duration shows when the hit rate is {points}"


def _squeezed(seconds: Sequence[LoadLevel], columns: int) -> tuple[list[float], float]:
    """At most that many columns, each the worst of its seconds; and the columns to a second."""
    loads = [each.loads_per_s for each in seconds]
    if len(loads) <= columns:
        width = columns // len(loads)
        return [each for each in loads for _ in range(width)], width
    step = math.ceil(len(loads) / columns)
    return [max(loads[at : at + step]) for at in range(0, len(loads), step)], 1 / step


def _charts(prediction: Prediction) -> Iterator[Block]:
    """Each runs from the flush, and ends in a column for an outage."""
    seconds = prediction.after_flush
    values, per_s = _squeezed(seconds, CHART_COLUMNS - 12)
    marked = range(0, len(seconds), math.ceil(len(seconds) / 5))
    ticks = {int(second * per_s): format_duration(second) for second in marked}
    alarming = {
        int(second * per_s) + column
        for second, each in enumerate(seconds)
        if prediction.is_over(each)
        for column in range(math.ceil(per_s))
    }
    outage = range(len(values) + 4, len(values) + 10)
    ticks[outage[0]] = "outage"
    if prediction.is_over(prediction.outage):
        alarming.update(outage)
    values += [0] * 4 + [prediction.outage.loads_per_s] * len(outage)
    title = "Loads a second after a flush, and in an outage"
    yield Chart(title, values, ticks, alarming=frozenset(alarming))
    drawn = prediction.families[:_MOST_DRAWN]
    if len(drawn) > 1:
        width = max(13, *(min(len(each.pattern), 24) for each in drawn))
        rows = [
            (
                each.pattern[:width].ljust(width + 1),
                [
                    *_squeezed(each.after_flush, _SPARKLINE_COLUMNS)[0],
                    0,
                    *[each.outage.loads_per_s] * 3,
                ],
            )
            for each in drawn
        ]
        yield Sparklines("The same by family", rows)


def _row(each: FamilyPrediction) -> tuple[str, ...]:
    demands = (each.today, each.peak, each.outage)
    return (
        each.pattern,
        format_number(each.traffic.reads_per_s),
        format_duration(each.time.median_s) if each.time else "?",
        *("?" if d.in_flight is None else format_number(d.in_flight) for d in demands),
    )


def _named(patterns: Sequence[str]) -> str:
    more = len(patterns) - _MOST_NAMED
    return ", ".join(patterns[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _warnings(prediction: Prediction) -> Iterator[str]:
    if lead := left_out(prediction.traffic):
        yield lead
    yield from (f"Partial: {gap}." for gap in prediction.traffic.gaps)
    if untimed := [each.pattern for each in prediction.untimed]:
        yield (
            f"No load could be timed for {_named(untimed)} "
            f"({format_percent(prediction.untimed_share)} of the reads). The counts of loads "
            "running at once leave those keys out. Observe for longer, or give --load-time."
        )


def _notes(prediction: Prediction) -> Iterator[str]:
    yield from prediction.traffic.notes
    if prediction.traffic.sampled:
        yield (
            "The observation had pauses. The prediction treats the parts between them as one "
            "unbroken stretch of traffic."
        )
    if prediction.key_sample < 1:
        share = format_percent(prediction.key_sample)
        yield (
            f"The prediction tracked the busiest keys and a {share} sample of the other keys, then "
            "scaled the sample up."
        )
    if assumed := [e.pattern for e in prediction.families if e.repeating_basis == "assumed"]:
        yield (
            f"The prediction assumes that every caller who misses {_named(assumed)} runs its own "
            "load, since the traffic did not show otherwise. If callers share one load for each "
            "key, add --shared-loads."
        )
    if state := [each.family.pattern for each in prediction.left_out]:
        yield (
            "These families are left out because they are state, which a flush loses for good: "
            f"{_named(state)}."
        )
    yield (
        "These figures assume that loads stay as fast as today. An overloaded database is slower, "
        "so more loads would pile up."
    )
