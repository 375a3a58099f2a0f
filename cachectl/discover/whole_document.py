"""What `stale` found of the whole cache, as a document and as JSON data."""

from cachectl.discover import document
from cachectl.discover.whole_cache import WholeCache
from cachectl.keynames.masking import ShowKey
from cachectl.report.model import Block, Document, Heading, Paragraph, Table, Tone
from cachectl.servers.pasteable import Pasteable
from cachectl.stale.document import sections, stale_data
from cachectl.units import format_percent, plural


def whole_data(whole: WholeCache, show_key: ShowKey, paste: Pasteable) -> dict[str, object]:
    return stale_data(whole.outcomes, show_key, paste) | {
        "keys": whole.keys,
        "checked_share": whole.checked_share,
        "stale_share": whole.stale_share,
        "unchecked": [
            {"pattern": pattern, "reason": why, "keys": keys}
            for pattern, why, keys in whole.unchecked
        ],
        "tables_left_out": whole.found.why_by_table,
    }


def whole_document(
    whole: WholeCache, show_key: ShowKey, paste: Pasteable, *, everything: bool
) -> Document:
    blocks: list[Block] = [_headline(whole)]
    if rows := [
        (
            family.template,
            family.table,
            f"{whole.found.keys(family):,}",
            f"{check.outcome.judged:,}",
            f"{check.outcome.stale:,}" if check.outcome.judged else "unknown",
        )
        for family, check in whole.checks
    ]:
        blocks.append(
            Table(("Template", "Table", "Keys", "Compared", "Stale"), rows, text_columns=2)
        )
    told = [
        each
        for each in whole.outcomes
        if everything or each.stale or each.unknown or each.unseen_fields or each.failure
    ]
    blocks += sections(told, show_key, paste)
    if whole.unchecked:
        blocks += [Heading("Not checked"), *document.reasons_table(whole.unchecked, everything)]
    return Document("", [*blocks, *document.notes(whole.found, everything)])


def _headline(whole: WholeCache) -> Paragraph:
    if not whole.keys:
        return Paragraph("The server has no keys, so there is nothing to check.")
    keys = plural(whole.keys, "key")
    if whole.stale_share is None:
        return Paragraph(f"None of {keys} could be checked, so nothing is known.", "warning")
    checked = f"{format_percent(whole.checked_share or 0)} of {keys} could be checked"
    if whole.state_keys:
        checked += f", and {format_percent(whole.state_keys / whole.keys)} are state, not cache"
    stale = sum(each.stale for each in whole.outcomes)
    judged = sum(each.judged for each in whole.outcomes)
    tone: Tone = "critical" if stale else "warning" if whole.unseen else "good"
    about = "" if all(each.complete for each in whole.outcomes) else "about "
    share = f"{about}{format_percent(whole.stale_share)} are" if stale else "none was found"
    counted = f"{stale:,} of {plural(judged, 'entry', 'entries')} compared"
    return Paragraph(f"{checked}. Of those checked, {share} stale: {counted}.", tone)
