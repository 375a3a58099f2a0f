"""The outcomes of checks, as a document and as JSON data."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cachectl.config import StaleCheck
from cachectl.keynames.masking import ShowKey
from cachectl.report.model import Block, Code, Document, Facts, Heading, Paragraph, Table, Tone
from cachectl.servers.pasteable import Pasteable
from cachectl.stale.inspection import CheckOptions, StaleEntry, Staleness
from cachectl.text import printable
from cachectl.units import format_duration, format_percent, plural

_MOST_EXAMPLES, _LONGEST_VALUE = 10, 200
_ENOUGH_TO_DOUBT = 20
_WHY = {"row-gone": "its row is gone", "row-exists": "cached as not found, but the row exists"}


def limits_of(options: CheckOptions, timeout_s: float) -> str:
    keys = "every key" if options.sample is None else f"up to {plural(options.sample, 'key')}"
    return (
        f"Each check compares {keys}, at most {options.max_rate:,.0f} a second. It works at most "
        f"{format_percent(options.max_load)} of the time, and gives each query or call up to "
        f"{format_duration(timeout_s)}"
    )


def plan_document(
    checks: Sequence[StaleCheck], options: CheckOptions, timeout_s: float
) -> Document:
    limits = f"{limits_of(options, timeout_s)}:"
    rows = [
        (each.app, "Call this function. It is your own code, so it must only read.")
        if each.app
        else (each.key or "", f"Run, read-only: {' '.join((each.query or '').split())}")
        for each in checks
    ]
    return Document(
        "Plan to compare cached values with their source", [Paragraph(limits), Facts(rows)]
    )


def eviction_plan(outcomes: Sequence[Staleness], show_key: ShowKey) -> Document:
    blocks = [block for each in outcomes if each.stale for block in _findings(each, show_key)]
    count = plural(sum(len(each.entries) for each in outcomes), "stale entry", "stale entries")
    return Document(f"Plan to evict {count}, unless they change first", blocks)


def advice_for(outcome: Staleness) -> str:
    if outcome.question:
        return outcome.question.reason
    if outcome.followed:
        remove = "" if outcome.evicted else " 'cachectl stale --evict' removes the stale entries."
        return (
            "'cachectl follow' is already set up to evict these keys. Either the stale entries "
            "were cached before that, or the follower is not working, or the entries hold columns "
            f"of another table.{remove} To check the follower:"
        )
    unsure = (
        "Postgres did not say whether 'cachectl follow' already covers these keys. "
        if outcome.followed is None
        else ""
    )
    return (
        f"{unsure}To evict these keys whenever their rows change, follow the table and keep "
        "'cachectl follow run' running:"
    )


def fix_for(outcome: Staleness, paste: Pasteable) -> list[str]:
    if not outcome.stale:
        return []
    if outcome.question:
        return list(outcome.question.fix)
    if outcome.followed:
        return [paste.cachectl("follow", "status")]
    table, template = outcome.following or ("TABLE", outcome.template)
    install = paste.cachectl("follow", "install", "--table", table, "--evict", template)
    if outcome.following:
        return [install]
    return [
        "# Which table do these keys cache, and does the template name its columns? Then:",
        f"#   {printable(install)}",
    ]


def _shown(value: Any) -> str:
    text = (
        value
        if isinstance(value, str)
        else json.dumps(value, default=str, ensure_ascii=False).strip('"')
    )
    text = text.encode(errors="replace").decode()
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "..."


def _entry_data(entry: StaleEntry, outcome: Staleness, show_key: ShowKey) -> dict[str, object]:
    values = {
        n: {"cached": _shown(old), "source": _shown(new)} for n, (old, new) in entry.values.items()
    }
    return {
        "key": show_key(entry.key, outcome.family),
        "reason": entry.why,
        "fields": entry.fields,
        "ttl_seconds": None if entry.life_s == math.inf else round(entry.life_s, 3),
        **({"values": values} if values else {}),
    }


def stale_data(
    outcomes: Sequence[Staleness], show_key: ShowKey, paste: Pasteable
) -> dict[str, object]:
    """With one check, its own fields are at the top too."""
    checks: list[dict[str, object]] = [
        {
            "template": each.template,
            "sampled": each.sampled,
            "stale": each.stale,
            "unknown": each.unknown.total(),
            "settled": each.settled,
            "stale_share": each.share,
            "interval": each.interval,
            "complete": each.complete,
            "compared_fields": list(each.compared),
            "uncompared_fields": dict(each.uncompared),
            "formats": dict(each.formats),
            "mostly_unknown": each.mostly_unknown,
            "unknown_reasons": dict(each.unknown),
            "evicted": each.evicted,
            "fix": "\n".join(fix_for(each, paste)),
            "notes": _notes(each),
        }
        for each in outcomes
    ]
    return {
        "command": "stale",
        **(checks[0] if len(checks) == 1 else {}),
        "sampled": sum(each.sampled for each in outcomes),
        "stale": sum(each.stale for each in outcomes),
        "unknown": sum(each.unknown.total() for each in outcomes),
        "entries": [
            _entry_data(entry, each, show_key) for each in outcomes for entry in each.entries
        ],
        "checks": checks,
    }


def _notes(outcome: Staleness) -> list[str]:
    notes = list(outcome.notes)
    if outcome.interrupted or outcome.failure:
        notes.append(f"The check ended early: {outcome.failure or 'interrupted'}.")
    if outcome.left_out:
        others = plural(outcome.left_out, "other key")
        notes.append(f"{others} under {outcome.family} did not fit the template.")
    if expired := sum(not entry.life_s for entry in outcome.entries):
        notes.append(
            f"In {expired:,} of the stale entries, the expiry stored inside the value has passed, "
            "so most reads treat them as misses. They still show that a row changed and its key "
            "was not evicted."
        )
    if outcome.judged >= _ENOUGH_TO_DOUBT:
        notes += [
            f"Every entry differs in {name}. If the application converts that field, convert it in "
            "the query too, or use --ignore-field."
            for name, count in outcome.differing.items()
            if count == outcome.judged
        ]
    return notes


def summary(outcome: Staleness) -> str:
    if not outcome.sampled:
        return f"No key fits {outcome.template}, so nothing is known."
    read, unknown = plural(outcome.sampled, "entry", "entries"), outcome.unknown.total()
    if not outcome.judged:
        return f"None of {read} could be compared, so nothing is known."
    if outcome.mostly_unknown:
        verb = "is" if outcome.stale <= 1 else "are"
        stale = f"{outcome.stale:,}" if outcome.stale else "none"
        return (
            f"{unknown:,} of {read} could not be compared, so the stale share is not known. "
            f"Of the other {outcome.judged:,}, {stale} {verb} stale."
        )
    sentences = [_share(outcome)]
    if unknown:
        sentences.append(f"{unknown:,} more could not be compared.")
    if fields := outcome.unseen_fields:
        sentences.append(f"These fields could not be compared: {', '.join(fields)}.")
    return " ".join(sentences)


def _share(outcome: Staleness) -> str:
    entries, interval = plural(outcome.judged, "entry", "entries"), outcome.interval or (0, 1)
    low, high = (f"{100 * end:.2g}%" if end < 0.1 else f"{end:.0%}" for end in interval)
    if not outcome.stale:
        sample = (
            ""
            if outcome.complete
            else f" This is a sample, so up to {high} of all entries may still be stale."
        )
        return f"None of {entries} is stale.{sample}"
    share = format_percent(outcome.share or 0)
    sample = (
        ""
        if outcome.complete
        else f" This is a sample, so {low} to {high} of all entries are likely to be stale."
    )
    verb = "is" if outcome.stale == 1 else "are"
    return f"{outcome.stale:,} of {entries} ({share}) {verb} stale.{sample}"


def _findings(outcome: Staleness, show_key: ShowKey) -> Iterator[Block]:
    is_whole = outcome.judged and not (outcome.mostly_unknown or outcome.unseen_fields)
    tone: Tone = "critical" if outcome.stale else "good" if is_whole else "warning"
    yield Paragraph(summary(outcome), tone)
    # Those that will be wrong for longest.
    examples = sorted(outcome.entries, key=lambda entry: -entry.life_s)[:_MOST_EXAMPLES]
    if examples:
        rows = [
            (
                show_key(each.key, outcome.family),
                _WHY.get(each.why) or ", ".join(each.fields),
                "for good" if each.life_s == math.inf else format_duration(round(each.life_s)),
            )
            for each in examples
        ]
        yield Table(("Key", "What differs", "Stays cached"), rows, text_columns=2)
    if values := [
        (show_key(each.key, outcome.family), name, *map(_shown, pair))
        for each in examples
        for name, pair in each.values.items()
    ]:
        yield Table(("Key", "Field", "Cached", "Source"), values, text_columns=4)


def unseen(outcomes: Sequence[Staleness]) -> str | None:
    """Why finding nothing stale would be no all-clear."""
    if unfit := [each.template for each in outcomes if each.left_out and not each.sampled]:
        return f"some keys start like {' and '.join(unfit)}, but none fits the whole template"
    if unread := [each.template for each in outcomes if each.mostly_unknown]:
        return f"most entries of {' and '.join(unread)} could not be compared"
    return None


def _overall(outcomes: Sequence[Staleness]) -> Iterator[Paragraph]:
    """So that the first check's line is not taken for the verdict on all."""
    if len(outcomes) < 2:
        return
    stale = sum(bool(each.stale) for each in outcomes)
    blind = sum(each.mostly_unknown or not each.sampled for each in outcomes)
    text = f"Of {len(outcomes)} checks, {stale or 'none'} found stale entries"
    text += f", and {blind} could compare little or nothing." if blind else "."
    yield Paragraph(text, "critical" if stale else "warning" if blind else "good")


def stale_document(outcomes: Sequence[Staleness], show_key: ShowKey, paste: Pasteable) -> Document:
    return Document("", [*_overall(outcomes), *sections(outcomes, show_key, paste)])


def sections(outcomes: Sequence[Staleness], show_key: ShowKey, paste: Pasteable) -> list[Block]:
    blocks: list[Block] = []
    for each in outcomes:
        blocks += [Heading(each.template), *_findings(each, show_key)]
        facts = [("Compared", ", ".join(list(each.compared)[:40]))] if each.compared else []
        if each.uncompared:
            counts = each.uncompared.most_common(40)
            facts.append(("Left out", ", ".join(f"{name} in {n:,}" for name, n in counts)))
        if each.formats:
            counts = each.formats.most_common(5)
            facts.append(("Stored as", ", ".join(f"{name} ({n:,})" for name, n in counts)))
        facts += [("Unknown", f"{count:,}: {why}") for why, count in each.unknown.most_common(5)]
        if each.settled:
            facts.append(("Settled", f"{each.settled:,} differed only for a moment"))
        if each.evicted is not None:
            facts.append(("Evicted", f"{each.evicted:,} of {each.stale:,}"))
        blocks += [Facts(facts)] if facts else []
        blocks += (Paragraph(note, "quiet") for note in _notes(each))
        if fix := fix_for(each, paste):
            blocks += [Paragraph(advice_for(each)), Code(fix)]
    return blocks
