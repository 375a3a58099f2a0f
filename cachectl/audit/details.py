"""The tables and the chart below an audit's findings."""

import datetime
from collections.abc import Iterator, Sequence

from cachectl.audit.judge import Audit
from cachectl.audit.phrases import label
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.causes import listed
from cachectl.keynames.masking import ShowKey
from cachectl.keyspace.chart import log_chart
from cachectl.keyspace.summary import FamilySummary, Keyspace, Percentiles
from cachectl.report.model import CHART_COLUMNS, Bars, Block, Facts, Heading, Paragraph, Table
from cachectl.servers.info import memory_in_use
from cachectl.units import format_duration, format_percent, format_size, plural

_MOST_FAMILIES = 25
_MOST_KEYS = 5
_MOST_NAMED = 3
_WORTH_LISTING_BYTES = 10_000


def keyspace_blocks(audit: Audit, show_key: ShowKey, everything: bool) -> Iterator[Block]:
    keyspace = audit.snapshot.keyspace
    if not keyspace.families:
        return
    shown = keyspace.families if everything else keyspace.families[:_MOST_FAMILIES]
    yield Heading("Key families")
    if sized := [(label(s.pattern), s.bytes, format_size(s.bytes)) for s in shown[:12] if s.bytes]:
        yield Bars("Memory by family", sized)
    yield Table(
        ("Family", "Kind", "Type", "Keys", "Memory", "No TTL", "TTL", "Idle"),
        [_family_row(stats, keyspace) for stats in shown],
        text_columns=3,
    )
    notes = ["TTL and Idle are medians."]
    if len(shown) < len(keyspace.families):
        notes.append(f"--all lists {len(keyspace.families) - len(shown)} more, and percentiles.")
    if vanished := keyspace.skipped.get("vanished"):
        notes.append(f"{plural(vanished, 'key')} vanished during the scan.")
    names = {"sizes": "Memory", "types": "Type", "usage": "Idle"}
    notes += [f"{names[part]} is unknown: {why}." for part, why in keyspace.missing.items()]
    yield Paragraph(" ".join(notes), "quiet")
    yield from _kinds(shown, everything)
    if everything:
        yield from _percentiles(shown)
    if spans := keyspace.forecast.log_spans(CHART_COLUMNS):
        cliffs = [f.evidence["in_seconds"] for f in audit.findings if f.rule == "expiry-cliff"]
        yield Heading("Expiry forecast")
        yield log_chart(spans, [int(str(second)) for second in cliffs])
        if early := [
            label(s.pattern) for s in keyspace.families if s.inner_expiry and s.inner_expiry.lags
        ]:
            which = listed(early, None if everything else _MOST_NAMED)
            note = (
                "This chart shows Redis TTLs. These families miss sooner, because their values "
                f"hold an earlier expiry: {which}."
            )
            yield Paragraph(note, "warning")
    yield from _top_keys(keyspace, show_key, len(keyspace.biggest) if everything else _MOST_KEYS)


def _percentiles(families: Sequence[FamilySummary]) -> Iterator[Block]:
    """Of the families for which they say more than the medians above."""
    rows = []
    for stats in families:
        ttl, idle = _spread(stats.ttl_s), _spread(stats.idle_s)
        if len(set(ttl)) > 1 or len(set(idle)) > 1:
            rows.append((label(stats.pattern), *ttl, *idle))
    if rows:
        yield Table(("Family", "TTL p50", "p90", "p99", "Idle p50", "p90", "p99"), rows)


def _kinds(families: Sequence[FamilySummary], everything: bool) -> Iterator[Block]:
    names: dict[tuple[str, str], list[str]] = {}
    for stats in sorted(families, key=lambda stats: stats.family.shown_kind):
        names.setdefault((stats.family.shown_kind, stats.family.evidence), []).append(
            label(stats.pattern)
        )
    most = None if everything else _MOST_NAMED
    yield Heading("Why each family has its kind")
    yield Facts(
        [
            (kind, f"{why[0].upper()}{why[1:]}: {listed(patterns, most)}")
            for (kind, why), patterns in names.items()
        ]
    )
    if any(kind == "likely cache" for kind, _ in names):
        note = (
            'Fixes do not evict a "likely cache" family or give it a TTL. To allow that, set kind '
            '= "cache" for the family in cachectl.toml.'
        )
        yield Paragraph(note, "quiet")


def _family_row(stats: FamilySummary, keyspace: Keyspace) -> tuple[str, ...]:
    margin = keyspace.margin(stats.keys)
    error = f"±{max(margin / stats.keys, 0.01):.0%}" if margin else ""
    kind = next(iter(stats.types), "unknown")
    return (
        label(stats.pattern),
        stats.family.shown_kind,
        "?" if kind == "unknown" else kind + ("+" if len(stats.types) > 1 else ""),
        f"{stats.keys:,}{error}",
        "?" if stats.bytes is None else format_size(stats.bytes),
        format_percent(stats.lasting / stats.keys) if stats.lasting else "-",
        _spread(stats.ttl_s)[0],
        _spread(stats.idle_s)[0],
    )


def _spread(durations: Percentiles | None) -> tuple[str, ...]:
    if durations is None:
        return ("-",) * 3
    return tuple(map(_rough, (durations.p50, durations.p90, durations.p99)))


def _rough(seconds: float) -> str:
    """One unit, since a percentile is only good to a few percent."""
    for unit, size, least in (("d", 86_400, 2), ("h", 3600, 2), ("m", 60, 2)):
        if seconds >= least * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.0f}s"


def _top_keys(keyspace: Keyspace, show_key: ShowKey, most: int) -> Iterator[Block]:
    among = "" if keyspace.complete else " among those examined"
    biggest = [key for key in keyspace.biggest if (key.bytes or 0) >= _WORTH_LISTING_BYTES]
    if biggest:
        # A family's keys of about one size tell no more than the first of them.
        distinct: dict[tuple[str, int], tuple[str, ...]] = {}
        for key in biggest:
            size = key.bytes or 0
            row = (label(show_key(key.name, key.pattern)), key.type, format_size(size))
            distinct.setdefault((key.pattern, size.bit_length()), row)
        yield Heading(f"Biggest keys{among}")
        yield Table(("Key", "Type", "Memory"), [*distinct.values()][:most], text_columns=2)
    if keyspace.hottest:
        yield Heading(f"Hottest keys{among}")
        hottest = keyspace.hottest[: max(most, _MOST_KEYS)]
        rows = [(label(show_key(k.name, k.pattern)), k.type, str(k.frequency)) for k in hottest]
        yield Table(("Key", "Type", "LFU counter (logarithmic)"), rows, text_columns=2)


def server_blocks(snapshot: Snapshot) -> Iterator[Block]:
    yield Heading("Server")
    yield Facts(list(_server_facts(snapshot)))
    if len(snapshot.nodes) > 1:
        rows = [
            (
                str(node.endpoint),
                "?"
                if snapshot.keys_without_ttl is None
                else f"{int(node.databases().get(snapshot.db, {}).get('keys', 0)):,}",
                format_size(node.used_bytes) if "used_memory" in node.info else "?",
                str(len(node.info.replicas())) if "role" in node.info else "?",
                format_duration(node.round_trip_s),
            )
            for node in snapshot.nodes
        ]
        yield Table(("Shard", "Keys", "Memory", "Replicas", "Round trip"), rows)
    busiest = max(
        snapshot.nodes, key=lambda node: node.info.sum_of_shown("total_commands_processed")
    )
    if latencies := busiest.latencies()[:_MOST_KEYS]:
        where = f" on {busiest.endpoint}" if len(snapshot.nodes) > 1 else ""
        yield Table(
            (f"Time in the server{where}", "Calls", "p50", "p99", "p99.9"),
            [
                (c.command, f"{c.calls:,}", *map(format_duration, (c.p50_s, c.p99_s, c.p999_s)))
                for c in latencies
            ],
        )


def _server_facts(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    total, nodes = snapshot.total_if_shown, snapshot.nodes
    policies = " and ".join(dict.fromkeys(node.policy or "policy unknown" for node in nodes))
    yield "Memory", f"{memory_in_use(total('used_memory'), total('maxmemory'))}, {policies}"
    if total("mem_fragmentation_ratio"):
        ratio = max(node.info.need("mem_fragmentation_ratio") for node in nodes)
        wasted = total("allocator_frag_bytes")
        more = "" if wasted is None else f"; the allocator wastes {format_size(wasted)}"
        yield "Fragmentation", f"ratio {ratio:.2f}{more}"
    if all(node.counts_lookups for node in nodes):
        hits, misses = sum(node.hits for node in nodes), sum(node.misses for node in nodes)
        if hits + misses:
            rate = format_percent(hits / (hits + misses))
            yield "Hit rate", f"{rate} of {plural(hits + misses, 'lookup')}"
    else:
        yield "Hit rate", "unknown"
    if evicted := total("evicted_keys"):
        now = sum(node.evictions_per_s for node in nodes)
        yield "Evictions", f"{evicted:,.0f} in all, {now:,.0f} a second now"
    if (clients := total("connected_clients")) is not None:
        blocked = total("blocked_clients")
        yield (
            "Clients",
            f"{clients:,.0f}" + ("" if blocked is None else f", {blocked:,.0f} blocked"),
        )
    if total("uptime_in_seconds") is not None:
        yield "Up for", format_duration(min(n.info.need("uptime_in_seconds") for n in nodes))
    taken = datetime.datetime.fromtimestamp(snapshot.keyspace.forecast.origin_s, datetime.UTC)
    yield "Audited at", f"{taken:%Y-%m-%d %H:%M:%S} UTC"
    yield "Round trip", format_duration(max(node.round_trip_s for node in nodes))
