"""The bloom commands that need neither Postgres nor numpy."""

import sys
from collections.abc import Sequence

from cachectl.bloom import answers, document
from cachectl.bloom.health import health_of, list_filters, scanned_names
from cachectl.bloom.sizing import shape_for
from cachectl.bloom.store import FilterStore, indexed_names
from cachectl.cli.invocation import Invocation
from cachectl.errors import UsageError, did_you_mean
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.report.model import Document, Paragraph
from cachectl.servers.throttle import Throttle
from cachectl.text import printable
from cachectl.units import plural


def _typed(values: Sequence[str]) -> list[str]:
    if "-" in values and sys.stdin is None:
        raise UsageError("'-' reads values from standard input, which is closed")
    piped = answers.lines_of(sys.stdin.buffer.read()) if "-" in values else []
    return [each for value in values for each in (piped if value == "-" else [value])]


def check(name: str, values: Sequence[str]) -> None:
    run, keys, typed = Invocation(), FilterKeys(name), _typed(values)
    with run.connect() as deployment:
        found = answers.check(FilterStore(deployment, keys), typed)
        known = indexed_names(deployment) if found.health.state == "missing" else [name]
    hint = "" if name in known else did_you_mean(name, known)
    notes = document.check_notes(found, hint, run.pasteable.cachectl)
    # Plain lines for grep and cut, so the notes go to stderr.
    lines = (
        f"{'absent' if absent else 'maybe'}\t{printable(value)}\n"
        for value, absent in zip(typed, found.absent, strict=True)
    )
    run.emit(document.check_data(typed, found), lambda: notes, text=lambda: "".join(lines))
    if run.format == "text":
        from cachectl.report import terminal

        terminal.render(notes, sys.stderr)


def add(name: str, values: Sequence[str]) -> None:
    run, keys, typed = Invocation(), FilterKeys(name), _typed(values)
    with run.connect() as deployment:
        answers.add(FilterStore(deployment, keys), typed)
    done = Paragraph(f"Added {plural(len(typed), 'value')} to the filter {name}.")
    run.emit({"name": name, "added": len(typed)}, lambda: Document("", [done]))


def info(name: str) -> None:
    run, keys = Invocation(), FilterKeys(name)
    with run.connect() as deployment:
        store = FilterStore(deployment, keys)
        live = store.require()
        throttle = Throttle(run.options.max_load, store.node.round_trips_s[0])
        bits_set = store.count_set(live, throttle)
        health, live = health_of(store), store.require_still(live)
    counted = {"bits_set": bits_set, "present_error_rate": live.shape.error_rate_with(bits_set)}
    run.emit(
        document.health_data(health) | counted,
        lambda: document.info_document(health, live, bits_set, run.pasteable.cachectl),
    )


def list_all() -> None:
    run = Invocation()
    with run.connect() as deployment:
        filters = list_filters(deployment, scanned_names(deployment, run.options.max_load))
    run.emit(
        {"filters": [document.health_data(each) for each in filters]},
        lambda: document.list_document(filters, run.pasteable.cachectl),
    )


def drop(name: str) -> None:
    run, keys = Invocation(), FilterKeys(name)
    dry_run = run.options.dry_run
    with run.connect() as deployment:
        deployment.require_writable()
        store = FilterStore(deployment, keys)
        health = health_of(store)
        known = health.state != "missing" or health.building or name in indexed_names(deployment)
        if not known:
            store.require()
        if not dry_run:
            store.drop()
    verb = "This would drop" if dry_run else "Dropped"
    blocks = [Paragraph(f"{verb} the filter {name}. Without it every answer is 'maybe'.")]
    if health.followed:
        blocks.append(Paragraph("Its table is followed, so a follower will build it again."))
    data = {"name": name, "dropped": not dry_run, **({"dry_run": True} if dry_run else {})}
    run.emit(data, lambda: Document("", blocks))


def plan(capacity: int, error_rate: float) -> None:
    run, shape = Invocation(), shape_for(capacity, error_rate)
    run.emit(
        document.plan_data(shape, capacity, error_rate),
        lambda: document.plan_document(shape, capacity, error_rate),
    )
