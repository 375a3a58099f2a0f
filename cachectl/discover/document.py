"""A discovery and its plan, as a document and as JSON data."""

from collections.abc import Iterator, Sequence

from cachectl.discover.result import IS_IT_CACHE, Discovery, Mapped
from cachectl.discover.samples import MOST_KEYS
from cachectl.discover.search import DiscoveryOptions
from cachectl.findings import fix_lines
from cachectl.report.model import Block, Callout, Code, Document, Facts, Heading, Paragraph, Table
from cachectl.servers.pasteable import Pasteable
from cachectl.units import format_duration, format_percent, plural

_MOST_ROWS, _MOST_COLUMNS, _MOST_TABLES = 20, 4, 5
_LONGEST_UNFOLDED = 36
_DECLARE = (
    "To record the answer, set the family's kind in cachectl.toml, or run cachectl init with --dsn."
)


def plan_rows(options: DiscoveryOptions) -> list[tuple[str, str]]:
    return [
        (
            "Redis",
            f"Scan up to {options.sample:,} names. Read up to {MOST_KEYS} values of each family "
            "that may be cache.",
        ),
        (
            "Postgres",
            "Read the catalog. Look up those keys' ids in unique indexes. Each query is read-only "
            f"and may take {format_duration(options.timeout_s)} at most.",
        ),
    ]


def plan_document(options: DiscoveryOptions, *more: tuple[str, str]) -> Document:
    limits = (
        "This changes nothing, shows no cached value, and uses at most "
        f"{format_percent(options.max_load)} of each server's time."
    )
    blocks: list[Block] = [Paragraph(limits), Facts([*plan_rows(options), *more])]
    return Document("Plan to find which keys cache which rows", blocks)


def questions_of(family: Mapped) -> str:
    return " ".join(dict.fromkeys(doubt.question for doubt in family.doubts))


def reasons_of(family: Mapped) -> list[str]:
    """Why it has no command that is ready to paste."""
    return [*(doubt.reason for doubt in family.doubts), *filter(None, [family.follow_problem])]


def fix_for(family: Mapped, paste: Pasteable) -> list[str]:
    if family.followed:
        return []
    if family.follow_problem:
        own = "Evict its keys where the application writes the row."
        return fix_lines.comment(f"{questions_of(family)} If so: {own}" if family.doubts else own)
    install = paste.cachectl(
        "follow", "install", "--table", family.table, "--evict", family.template
    )
    if family.doubts:
        return fix_lines.undecided(f"{questions_of(family)} If so:", [install])
    return [install]


def discovery_data(found: Discovery, paste: Pasteable) -> dict[str, object]:
    return {
        "command": "discover",
        "families": [
            {
                "pattern": each.pattern,
                "template": each.template,
                "table": each.table,
                "columns": each.columns,
                "other_fields": each.other_fields,
                "format": each.format,
                "keys": found.keys(each),
                "sampled": each.sampled,
                "matched": each.matched,
                "query": each.check.query if each.check else None,
                "copy": each.is_copy,
                "doubts": reasons_of(each),
                "followed": each.followed,
                "fix": "\n".join(fix_for(each, paste)),
            }
            for each in found.families
        ],
        "unmapped": [
            {"pattern": each.pattern, "reason": each.reason, "keys": found.keys(each)}
            for each in found.unmapped
        ],
        "keys": found.keys(*found.families, *found.unmapped),
        "complete": found.weight == 1,
        "tables": found.tables,
        "tables_left_out": found.why_by_table,
        "queries": found.queries,
        "lookups": found.lookups,
        "notes": found.notes,
    }


def discovery_document(found: Discovery, paste: Pasteable, *, everything: bool) -> Document:
    blocks: list[Block] = [_headline(found)]
    if found.families:
        rows = [
            (
                each.template,
                each.table,
                _columns(each, everything),
                each.format,
                f"{found.keys(each):,}",
                f"{each.matched} of {each.sampled}",
            )
            for each in found.families
        ]
        titles = "Template", "Table", "Holds", "Stored as", "Keys", "Matched"
        are_short = max(len(row[0]) + len(row[1]) for row in rows) <= _LONGEST_UNFOLDED
        blocks.append(Table(titles, rows, text_columns=4, whole_columns=2 if are_short else 0))
    blocks += _fixes(found.families, paste)
    if found.unmapped:
        reasons = [(each.pattern, each.reason, found.keys(each)) for each in found.unmapped]
        blocks += [Heading("Not mapped"), *reasons_table(reasons, everything)]
    return Document("", [*blocks, *notes(found, everything)])


def _headline(found: Discovery) -> Paragraph:
    mapped, keys = len(found.families), found.keys(*found.families, *found.unmapped)
    if not keys:
        return Paragraph("The server has no keys, so there is nothing to map.")
    families = plural(mapped + len(found.unmapped), "family", "families")
    if not mapped:
        return Paragraph(f"Of {families}, none was found to hold rows of this database.", "warning")
    share = format_percent(found.keys(*found.families) / keys)
    verb = "holds" if mapped == 1 else "hold"
    return Paragraph(
        f"{mapped:,} of {families} {verb} database rows. That covers {share} of the {keys:,} keys."
    )


def _columns(family: Mapped, everything: bool) -> str:
    if everything or len(family.columns) <= _MOST_COLUMNS:
        return ", ".join(family.columns)
    return plural(len(family.columns), "column")


def _fixes(families: Sequence[Mapped], paste: Pasteable) -> Iterator[Block]:
    if followed := [each.template for each in families if each.followed]:
        yield Paragraph(f"Already followed: {', '.join(followed)}.", "good")
    ready = [each for each in families if not reasons_of(each) and not each.followed]
    if ready:
        yield Paragraph(
            "These families are plain copies of their rows. To evict a key whenever its row "
            "changes, follow the tables and keep 'cachectl follow run' running:"
        )
        yield Code([line for each in ready for line in fix_for(each, paste)])
    for each in families:
        if reasons_of(each) and not each.followed:
            advice = _DECLARE if IS_IT_CACHE in questions_of(each) else ""
            yield Callout(
                "info", "ask", each.template, reasons_of(each), advice, fix_for(each, paste)
            )


def reasons_table(reasons: Sequence[tuple[str, str, int]], everything: bool) -> Iterator[Block]:
    shown = reasons if everything else reasons[:_MOST_ROWS]
    rows = [(pattern, why, f"{keys:,}") for pattern, why, keys in shown]
    yield Table(("Family", "Why", "Keys"), rows, text_columns=2)
    if more := len(reasons) - len(shown):
        yield Paragraph(f"And {more:,} smaller ones, which --format json lists.", "quiet")


def notes(found: Discovery, everything: bool) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for table, why in found.why_by_table.items():
        by_reason.setdefault(why, []).append(table)
    for why, tables in by_reason.items():
        shown = tables if everything else tables[:_MOST_TABLES]
        more = f" and {len(tables) - len(shown):,} more" if len(shown) < len(tables) else ""
        yield Paragraph(f"Not searched: {', '.join(shown)}{more}, since {why}.", "warning")
    if found.weight > 1:
        sample = f"The counts are from a sample of {format_percent(1 / found.weight)} of the keys."
        yield Paragraph(sample, "quiet")
    yield from (Paragraph(note, "quiet") for note in found.notes)
