"""The plan for a service, and its runs, as documents and as JSON data."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from cachectl.keynames.masking import reveal
from cachectl.keynames.urls import shown_url
from cachectl.report.model import Block, Document, Facts, Paragraph, Table
from cachectl.stampede import document
from cachectl.stampede.http.pause import PauseEffect
from cachectl.stampede.http.plan import AFTER_PAUSE_S, BEFORE_PAUSE_S
from cachectl.stampede.http.runner import HttpRig, HttpRun
from cachectl.stampede.http.worker import MOST_ERRORS, OF_THE_LAST
from cachectl.stampede.scenarios import Scenario
from cachectl.units import format_duration, plural

_SOURCES = {
    "pg_stat_statements": "queries, by pg_stat_statements",
    "pg_stat_database": "transactions, by Postgres's statistics",
    "redis": "the values that the service stored in Redis",
}


def planned_requests(scenario: Scenario, rig: HttpRig) -> int:
    lead_s = BEFORE_PAUSE_S if scenario.name == "outage" else 0
    return round(scenario.rate * (lead_s + scenario.duration_s)) or rig.processes * rig.callers


def plan_document(
    rig: HttpRig, scenarios: Sequence[Scenario], redis: str | None, postgres: str | None
) -> Document:
    facts = [
        (
            each.name,
            f"{each.rate:,.0f} a second for {format_duration(each.duration_s)}: {each.story}"
            if each.duration_s
            else f"{planned_requests(each, rig):,} at once",
        )
        for each in scenarios
    ]
    if rig.evict and scenarios[0].name == "cold":
        facts.insert(0, ("First", f"Delete {', '.join(map(reveal, rig.evict))} in {redis}"))
    if names := [name for name, _ in rig.service.options.headers]:
        facts.append(("Headers", ", ".join(names)))
    if redis:
        facts.append(("Redis", f"Watch {redis} with MONITOR, which slows it"))
    if postgres:
        facts.append(("Postgres", f"Read the statistics of {postgres}"))
    total = sum(planned_requests(each, rig) for each in scenarios)
    text = (
        f"About {plural(total, 'GET request')}. Each sending process stops if {MOST_ERRORS} of its "
        f"last {OF_THE_LAST} requests failed. A service with no protection passes this load on to "
        "its database."
    )
    blocks: list[Block] = [Facts(facts), Paragraph(text)]
    if scenarios[-1].name == "outage":
        warning = (
            f"The outage scenario pauses {redis} for "
            f"{format_duration(scenarios[-1].duration_s - AFTER_PAUSE_S)}, for every client of "
            "every database, so use a staging server. Redis ends the pause by itself, even if "
            "cachectl is killed. A Sentinel or a health check with a shorter timeout will take the "
            "server for dead."
        )
        blocks.append(Paragraph(warning, "warning"))
    return Document(f"Plan for {shown_url(rig.service.template)}", blocks)


def breaches(runs: Sequence[HttpRun], max_calls: int | None, max_p99_s: float | None) -> list[str]:
    found = document.breaches([each.run for each in runs], max_calls, max_p99_s)
    for each in runs if (max_calls, max_p99_s) != (None, None) else ():
        # With a limit of 0, that nothing happened is what was asked for.
        reasons = [each.stopped, None if max_calls == 0 else each.proves_nothing]
        if each.run.unfinished:
            reasons.append(f"{plural(each.run.unfinished, 'request')} never finished")
        found += [f"{each.run.name}: {why}" for why in reasons if why]
    return list(dict.fromkeys(found))


def runs_data(runs: Sequence[HttpRun]) -> list[dict[str, object]]:
    return [
        data
        | {
            "origin_calls_from": each.counted_by,
            "fills": each.fills,
            "statuses": dict(sorted(each.statuses.items())),
            "stopped": each.stopped,
            "proves_nothing": each.proves_nothing,
            "distinct_ids": each.distinct_ids,
            "load_seconds": each.load_s and round(each.load_s, 6),
            "shared_misses": each.shared_misses,
            "pause": each.pause and asdict(each.pause),
            "notes": list(_notes(each)),
        }
        for each, data in zip(runs, document.runs_data([each.run for each in runs]), strict=True)
    ]


def _notes(each: HttpRun) -> Iterator[str]:
    if each.stopped:
        yield f"The run stopped early: {each.stopped}."
    if each.proves_nothing:
        yield f"This proves little: {each.proves_nothing}"
    yield from each.notes


def _pause_block(pause: PauseEffect) -> Paragraph:
    text = (
        f"outage: Redis was paused for {format_duration(pause.seconds)}. Of "
        f"{plural(pause.requests, 'request')} in the pause, {pause.errors:,} failed and "
        f"{pause.held:,} waited until Redis was back. The median request took "
        f"{document.milliseconds(pause.p50_ms or 0)} ms, against "
        f"{document.milliseconds(pause.p50_before_ms)} ms before the pause. Afterwards, "
        f"{pause.errors_after:,} failed."
    )
    is_harmed = pause.errors or pause.held or pause.errors_after
    return Paragraph(text, "warning" if is_harmed else "plain")


def runs_document(runs: Sequence[HttpRun], rig: HttpRig, failed: Sequence[str]) -> Document:
    plain = [each.run for each in runs]
    rows = [
        (
            each.run.scenario.name,
            *document.counts(each.run.requests, each.run.origin_calls, each.fills),
            document.milliseconds(each.run.latency_ms["p99"]),
            *document.counts(each.run.errors.total()),
            ", ".join(map(str, sorted(each.statuses))),
        )
        for each in runs
    ]
    sources = dict.fromkeys(_SOURCES[each.counted_by] for each in runs if each.counted_by)
    counted = (
        f"Origin calls are {' or '.join(sources)}." if sources else "Origin calls are not known."
    )
    columns = ("Scenario", "Requests", "Origin calls", "Fills", "p99 ms", "Errors", "Statuses")
    blocks: list[Block] = [
        Paragraph(
            counted + (" --dsn counts them." if not (sources or rig.database) else ""), "quiet"
        ),
        Table(columns, rows),
        *(_pause_block(each.pause) for each in runs if each.pause),
        *document.remarks(plain, failed),
        *(
            Paragraph(f"{each.run.name}: {note}", "warning")
            for each in runs
            for note in _notes(each)
        ),
        *document.latency_blocks(plain),
    ]
    return Document(f"Stampede test on {shown_url(rig.service.template)}", blocks)
