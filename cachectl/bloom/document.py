"""What the bloom commands report, as JSON fields and as documents."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict

from cachectl.bloom.answers import Answers
from cachectl.bloom.health import FilterHealth
from cachectl.bloom.sizing import MAX_BITS
from cachectl.keynames.ids import KIND_NAMES, describe_kinds
from cachectl.protocol.filters.hashing import COUNTER_BITS, Scheme, Shape
from cachectl.protocol.filters.layout import Filter
from cachectl.report.model import Block, Code, Document, Facts, Paragraph, Table
from cachectl.units import format_duration, format_percent, format_size, plural

Data = dict[str, object]
Paste = Callable[..., str]

_WHEN_TO_COUNT = (
    "A counting filter (--counting) can remove deleted rows, but takes four times the memory and "
    "needs a follower. It pays off when deleted ids are often asked for, and the table is too "
    "large to rebuild the filter often."
)
_UNUSABLE = {
    "missing": "There is no such filter: it was never built, or was evicted or deleted.",
    "damaged": "The filter is damaged.",
    "unknown-version": "The filter is in a format that this version of cachectl cannot read.",
}


def format_rate(rate: float) -> str:
    """Two significant digits, however small."""
    if rate < 1e-11:
        return "0%"
    digits = f"{rate * 100:.{max(1 - math.floor(math.log10(rate * 100)), 0)}f}"
    return (digits.rstrip("0").rstrip(".") if "." in digits else digits) + "%"


def _shape_facts(shape: Shape) -> list[tuple[str, str]]:
    scheme = ", as pybloom-live hashes" if shape.scheme == Scheme.PYBLOOM else ""
    return [
        ("Counters (m)" if shape.counting else "Bits (m)", f"{shape.bits:,}"),
        ("Hashes (k)", f"{shape.hashes}{scheme}"),
        ("Size", format_size(shape.size_bytes)),
    ]


def _shape_data(shape: Shape, capacity: int, error_rate: float) -> Data:
    sizes = {"bits": shape.bits, "hashes": shape.hashes, "bytes": shape.size_bytes}
    return {"capacity": capacity, "error_rate": error_rate, **sizes, "counting": shape.counting}


def filter_data(live: Filter) -> Data:
    origin = {name: value or None for name, value in asdict(live.origin).items()}
    del origin["signature"]
    types = [KIND_NAMES[kind] for kind in live.kinds]
    shape = _shape_data(live.shape, live.capacity, live.error_rate)
    return {"rows": live.rows, **shape, "types": types, **origin}


def health_data(health: FilterHealth) -> Data:
    data: Data = {"name": health.name, "key": health.key, "state": health.state}
    if live := health.filter:
        data |= filter_data(live) | {
            "added": live.added,
            "fill": health.fill,
            "present_error_rate": health.present_error_rate,
            "age_s": _age_s(health, live),
            "lease_left_s": health.lease_left_s,
        }
    return data | {
        "kept_current_by": health.keeper,
        "building": health.building,
        "evictable": health.evictable,
    }


def _age_s(health: FilterHealth, live: Filter) -> float:
    return max(health.now_ms - live.built_at_ms, 0) / 1000


def keeper_blocks(health: FilterHealth, paste: Paste) -> list[Block]:
    """Says whether anything keeps the filter current, and what to do if not."""
    live = health.filter
    if live is None or live.spoiled:
        why = f"It is invalid: {live.spoiled.reason}." if live else _UNUSABLE[health.state]
        until = "the build under way ends" if health.building else "it is built"
        return [Paragraph(f"{why} Every answer is 'maybe' until {until}.", "warning")]
    if health.keeper == "follower":
        return [Paragraph("A follower keeps it current.", "good")]
    if health.keeper == "application":
        ago = format_duration(max(health.now_ms - live.declared_at_ms, 1000) / 1000)
        text = f"The application keeps it current: it declared {ago} ago that it adds every new id."
        return [Paragraph(text, "good")]
    if health.followed:
        text = (
            "Nothing keeps it current: the follower has stopped vouching for it (its lease has "
            "lapsed), so every answer is 'maybe'."
            if health.lease_lapsed
            else "Nothing keeps it current yet, so rows added since the build look absent. Its "
            "table is followed: a follower that is caught up will start updating the filter within "
            "a second."
        )
        return [Paragraph(text, "warning"), Code([paste("follow", "status")])]
    origin = live.origin
    warning = Paragraph(
        "Nothing keeps it current: rows added since the build look absent, so BloomGuard lets "
        "every request through.",
        "warning",
    )
    declare = "If the application adds every new id itself, give BloomGuard adds_every_id=True."
    if not origin.table or origin.where:
        return [warning, Paragraph(declare)]
    followed = f"{health.name}={','.join(origin.columns)}"
    install = paste("follow", "install", "--table", origin.table, "--bloom", followed)
    return [warning, Paragraph(f"{declare} Otherwise follow the table:"), Code([install])]


def _size_facts(built: Filter) -> list[tuple[str, str]]:
    return [("Capacity", f"{built.capacity:,}"), *_shape_facts(built.shape)]


def planned_document(title: str, planned: Filter, losses: Sequence[str]) -> Document:
    warnings = [Paragraph(loss, "warning") for loss in losses]
    return Document(
        title, [Facts([("Rows", f"about {planned.rows:,}"), *_size_facts(planned)]), *warnings]
    )


def built_document(
    title: str, built: Filter, measured: float, probes: int, notes: Sequence[Block]
) -> Document:
    rates = (
        f"{format_rate(measured)} measured on {probes:,} absent keys; "
        f"{format_rate(built.error_rate)} at capacity"
    )
    facts = [("Rows", f"{built.rows:,}"), *_size_facts(built), ("False positives", rates)]
    return Document(title, [Facts(facts), *notes])


def info_document(health: FilterHealth, live: Filter, bits_set: int, paste: Paste) -> Document:
    share = bits_set / live.shape.bits
    present = live.shape.error_rate_with(bits_set)
    rates = f"{format_rate(present)} now; {format_rate(live.error_rate)} planned"
    since = f"{live.rows:,} built in, about {live.added:,} added since"
    facts = [
        ("Built from", str(live.origin)),
        ("Key type", describe_kinds(live.kinds)),
        ("Redis key", health.key),
        ("Age", format_duration(round(_age_s(health, live)))),
        ("Entries", f"about {live.entries:,}" if live.shape.counting else since),
        ("Fill", f"{format_percent(health.fill)} of a capacity of {live.capacity:,}"),
        *_shape_facts(live.shape),
        ("Above zero" if live.shape.counting else "Bits set", format_percent(share)),
        ("False positives", rates),
    ]
    notes = keeper_blocks(health, paste)
    if health.fill > 1:
        notes.append(Paragraph("It is over its capacity. Build it again.", "warning"))
    if health.evictable:
        notes.append(Paragraph("The server's policy may evict it; readers then get 'maybe'."))
    if health.building:
        notes.append(Paragraph("A replacement filter is being built."))
    notes.append(Paragraph(_about_counters(health, live), "quiet"))
    return Document(f"Filter {health.name}", [Facts(facts), *notes])


def _about_counters(health: FilterHealth, live: Filter) -> str:
    if not live.shape.counting:
        return f"A deleted row stays 'maybe' until the next build. {_WHEN_TO_COUNT}"
    if health.followed:
        return (
            "The follower removes deleted rows from this counting filter. That is worth the extra "
            "memory if many rows are deleted."
        )
    return (
        "No follower removes deleted rows from this counting filter, so a plain filter would do as "
        "well in a quarter of the memory."
    )


def list_document(filters: Sequence[FilterHealth], paste: Paste) -> Document:
    if not filters:
        example = Code([paste("bloom", "build", "--table", "TABLE")])
        return Document("", [Paragraph("There are no filters. Build one:"), example])
    rows = []
    for health in filters:
        numbers = ["", "", "", ""]
        if live := health.filter:
            size, age = format_size(live.end_offset), format_duration(round(_age_s(health, live)))
            numbers = [f"{live.entries:,}", format_percent(health.fill), size, age]
        rows.append([health.name, health.state, health.keeper, *numbers])
    return Document(
        "", [Table(["Name", "State", "Kept by", "Entries", "Fill", "Size", "Age"], rows, 3)]
    )


def check_data(typed: Sequence[str], answers: Answers) -> Data:
    results = [
        {"value": value, "answer": "absent" if absent else "maybe"}
        for value, absent in zip(typed, answers.absent, strict=True)
    ]
    health = answers.health
    about = {"name": health.name, "state": health.state, "kept_current_by": health.keeper}
    return {**about, "results": results}


def check_notes(answers: Answers, hint: str, paste: Paste) -> Document:
    notes = keeper_blocks(answers.health, paste) + ([Paragraph(hint)] if hint else [])
    if answers.unreadable and (live := answers.health.filter):
        count, kinds = plural(answers.unreadable, "value"), describe_kinds(live.kinds)
        notes.insert(0, Paragraph(f"{count} could not be read as ({kinds}), and got 'maybe'."))
    return Document("", notes)


def plan_data(shape: Shape, capacity: int, error_rate: float) -> Data:
    return _shape_data(shape, capacity, error_rate) | {
        "bits_per_entry": shape.bits / capacity,
        "counting_bytes": (shape.bits * COUNTER_BITS + 7) // 8,
        "fits_one_string": shape.bits <= MAX_BITS,
    }


def plan_document(shape: Shape, capacity: int, error_rate: float) -> Document:
    counting = format_size(shape.size_bytes * COUNTER_BITS)
    facts = [
        *_shape_facts(shape),
        ("Bits an entry", f"{shape.bits / capacity:.1f}"),
        ("Counting filter", f"{counting}, with {COUNTER_BITS}-bit counters that allow deletes"),
    ]
    rates = [
        [
            f"{fill:.0%}",
            f"{capacity * fill:,.0f}",
            format_rate(shape.error_rate_at(capacity * fill)),
        ]
        for fill in (0.5, 1, 1.5, 2)
    ]
    blocks: list[Block] = [
        Facts(facts),
        Table(["Fill", "Entries", "False positives"], rates, 0),
        Paragraph(_WHEN_TO_COUNT),
        Paragraph("m = −n·ln p / (ln 2)², k = (m/n)·ln 2, p ≈ (1 − e^(−kn/m))^k", "quiet"),
    ]
    if shape.bits > MAX_BITS:
        text = "That is more than a Redis string holds. Split the rows among several filters."
        blocks.append(Paragraph(text, "warning"))
    title = f"A filter for {plural(capacity, 'entry', 'entries')} at {format_rate(error_rate)}"
    return Document(title, blocks)
