"""Hit rates as a document and as JSON data."""

from collections.abc import Iterator
from dataclasses import asdict, astuple
from operator import attrgetter

from cachectl.keynames.masking import ShowKey
from cachectl.report.model import Block, Code, Document, Heading, Paragraph, Table
from cachectl.servers.pasteable import Pasteable
from cachectl.traffic.miss_advice import cause_blocks, not_stored_blocks, what_would_help
from cachectl.traffic.permission import FlagChanges
from cachectl.traffic.result import FamilyTraffic, Traffic
from cachectl.traffic.watchdog.flags import SETTING
from cachectl.units import format_duration, format_number, format_percent, plural

_MOST_FAMILIES = 25
_MOST_KEYS = 8
_MOST_LOOKUPS_A_READ = 10  # the library makes several for a miss, or for a key with tags
_METHODS = {
    "exact": "exact (MONITOR with keymiss notifications)",
    "estimated": "estimated (MONITOR alone)",
    "counters": "counters (published by cachectl.client)",
    "info": "INFO alone",
}


def consent_plan(changes: FlagChanges, paste: Pasteable) -> Document:
    if not changes.added:
        return Document("Plan", [Paragraph("Watch the server's traffic. No setting changes.")])
    repairs = [
        paste.redis_cli(n, "CONFIG", "SET", SETTING, was) for n, was in changes.before.items()
    ]
    intent = (
        "To learn which keys are missed or dropped, cachectl will add the flags "
        f"{''.join(sorted(changes.added))} to {SETTING} on {plural(len(repairs), 'node')}. The "
        "flags are removed afterwards, even if cachectl is killed. If the machine that runs "
        "cachectl goes down meanwhile, restore the setting yourself:"
    )
    return Document("Plan", [Paragraph(intent), Code(repairs)])


def traffic_data(traffic: Traffic, show_key: ShowKey) -> dict[str, object]:
    def keys(each: FamilyTraffic, counts: tuple[tuple[bytes, int], ...]) -> list[dict[str, object]]:
        return [{"key": show_key(name, each.family.pattern), "count": n} for name, n in counts]

    hits, lookups = traffic.server_hits, traffic.server_lookups
    return {
        "method": traffic.method,
        "seconds": round(traffic.seconds, 3),
        "families": [
            {
                "pattern": each.family.pattern,
                "kind": each.family.kind,
                "kind_evidence": each.family.evidence,
                "reads": each.reads,
                "writes": each.writes,
                "hits": each.hits,
                "misses": each.misses,
                "unjudged": each.unjudged,
                "miss_causes": each.miss_causes,
                "not_stored": each.not_stored,
                "would_help": what_would_help(each),
                "hit_rate": each.hit_rate,
                "interval": each.interval,
                "reads_per_second": round(each.reads_per_s, 2),
                **load_data(each),
                "local_hits": each.local_hits,
                "signs": each.signs and asdict(each.signs),
                "hottest": keys(each, each.hottest),
                "most_missed": keys(each, each.most_missed),
            }
            for each in traffic.families
            if each.reads or each.writes
        ],
        "server": {
            "hits": traffic.server_hits,
            "misses": traffic.server_misses,
            "hit_rate": hits / lookups if lookups and hits is not None else None,
        },
        "not_stored": traffic.not_stored,
        "check": traffic.check and asdict(traffic.check),
        "unseen_share": traffic.unseen_share,
        "notes": traffic.notes,
        "gaps": traffic.gaps,
    }


def load_data(each: FamilyTraffic) -> dict[str, float | None]:
    figures = {"load_seconds": each.load_s, "loads_in_flight": each.loads_in_flight}
    return {name: value and round(value, 6) for name, value in figures.items()}


def traffic_document(traffic: Traffic, where: str, show_key: ShowKey) -> Document:
    blocks = [*traffic_blocks(traffic), *_top_keys(traffic, show_key)]
    return Document(f"Hit rates on {where}", blocks)


def traffic_blocks(traffic: Traffic) -> Iterator[Block]:
    read = [each for each in traffic.families if each.reads]
    yield _headline(traffic)
    yield Paragraph(f"Method: {_METHODS[traffic.method]}. {_checked(traffic)}".strip(), "quiet")
    yield from (Paragraph(note, "quiet") for note in traffic.notes)
    yield from (Paragraph(f"Partial: {gap}.", "warning") for gap in traffic.gaps)
    if traffic.check and traffic.check.probes > traffic.check.reads:
        probes = plural(traffic.check.probes, "probe")
        yield Paragraph(f"{probes} such as TTL and TYPE are not counted as reads.", "quiet")
    yield from _cost_blocks(read)
    if read:
        columns = ("Family", "Reads/s", "Hits", "Misses", "Hit rate", "95% range")
        yield Table(columns, [_row(each) for each in read[:_MOST_FAMILIES]])
    if len(read) > _MOST_FAMILIES:
        yield Paragraph(f"--format json lists {len(read) - _MOST_FAMILIES} more.", "quiet")
    yield from cause_blocks(traffic, read[:_MOST_FAMILIES])
    yield from not_stored_blocks(traffic)
    signs = [
        (each.family.pattern, *(f"{count:,}" for count in astuple(each.signs)[:4]))
        for each in read[:_MOST_FAMILIES]
        if not each.family.role.marked and each.signs and any(astuple(each.signs)[1:4])
    ]
    if signs:
        yield Table(("Family", "Fills", "Repeated fills", "Unfilled misses", "Overwrites"), signs)


def _cost_blocks(families: list[FamilyTraffic]) -> Iterator[Block]:
    timed = [each for each in families if each.loads_in_flight]
    total = sum(each.loads_in_flight or 0 for each in timed)
    rows = [
        (
            each.family.pattern,
            format_number(each.loads_per_s or 0),
            format_duration(each.load_s or 0),
            format_number(each.loads_in_flight or 0),
            format_percent((each.loads_in_flight or 0) / total),
        )
        for each in timed[:_MOST_FAMILIES]
    ]
    if rows:
        pattern, *_, share = rows[0]
        yield Paragraph(f"Misses of {pattern} cost most: {share} of the time spent loading.")
        yield Table(("Family", "Loads/s", "Load time", "At once", "Share"), rows)


def left_out(traffic: Traffic) -> str | None:
    """What a headline must start with, where the families' reads are the smaller part."""
    if why := traffic.mostly_unseen:
        return f"{why}."
    check, families = traffic.check, traffic.families
    if check and check.reads_elsewhere > check.reads:
        return "Most reads were in other databases; choose one with -n."
    if (unjudged := sum(each.unjudged for each in families)) > sum(e.judged for e in families):
        return f"cachectl cannot tell whether {plural(unjudged, 'read')} hit or missed."
    reached_redis = sum(each.reads - (each.local_hits or 0) for each in families)
    lookups = traffic.server_lookups or 0
    if traffic.method == "counters" and lookups > _MOST_LOOKUPS_A_READ * (reached_redis + 10):
        return f"Most of the server's {lookups:,} lookups did not come from cachectl.client."
    return "Some traffic was not seen." if traffic.gaps else None


def _headline(traffic: Traffic) -> Paragraph:
    reads, hits = sum(e.judged for e in traffic.families), sum(e.hits for e in traffic.families)
    if traffic.method == "info":
        reads, hits = traffic.server_lookups or 0, traffic.server_hits or 0
    span = f" in {format_duration(round(traffic.seconds, 1) or 0.1)}" if traffic.seconds else ""
    rate = reads and f"{format_percent(hits / reads)} of {plural(reads, 'read')}{span} were hits."
    if lead := left_out(traffic):
        rest = f"Of the rest, {rate}" if rate else f"Nothing else was read{span}."
        return Paragraph(f"{lead} {rest}", "warning")
    return Paragraph(rate) if rate else Paragraph(f"No traffic: nothing was read{span}.", "warning")


def _checked(traffic: Traffic) -> str:
    check = traffic.check
    if traffic.method not in ("exact", "estimated"):
        return ""
    if check is None:
        return "The totals could not be checked against INFO."
    gaps = [f"{check.server_lookups:,} lookups (cachectl saw {check.seen_lookups:,})"]
    gaps *= check.server_lookups != check.seen_lookups
    allowed = 0 if traffic.method == "exact" else 0.01 * check.server_lookups
    if abs(check.server_misses - check.seen_misses) > allowed:
        gaps.append(f"{check.server_misses:,} misses (cachectl saw {check.seen_misses:,})")
    if not gaps:
        return "The totals match INFO."
    return f"INFO, which covers all commands and databases, counts {' and '.join(gaps)}."


def _row(each: FamilyTraffic) -> tuple[str, ...]:
    low, high = each.interval or (0, 1)
    return (
        each.family.pattern,
        f"{each.reads_per_s:,.{0 if each.reads_per_s >= 10 else 1}f}",
        f"{each.hits:,}",
        f"{each.misses:,}",
        "?" if each.hit_rate is None else f"{each.hit_rate:.1%}",
        f"{low * 100:.1f}–{high * 100:.1f}",
    )


def _top_keys(traffic: Traffic, show_key: ShowKey) -> Iterator[Block]:
    lists = {
        ("Hottest keys", "Reads and writes"): attrgetter("hottest"),
        ("Most missed", "Misses"): attrgetter("most_missed"),
    }
    for (title, unit), leading in lists.items():
        keys = [
            (name, count, each.family)
            for each in traffic.families
            for name, count in leading(each)[:2]
        ]
        top = sorted((key for key in keys if key[1] > 1), key=lambda key: -key[1])[:_MOST_KEYS]
        if top:
            rows = [(show_key(name, family.pattern), f"{n:,}") for name, n, family in top]
            yield Heading(title)
            yield Table(("Key", unit), rows)
