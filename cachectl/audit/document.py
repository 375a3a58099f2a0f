"""An audit as a document: the verdict and the findings first, then what they rest on."""

import datetime
from collections.abc import Iterator, Sequence

from cachectl.audit.details import keyspace_blocks, server_blocks
from cachectl.audit.judge import Audit
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.document import (
    finding_blocks,
    unchecked_blocks,
    verdict_block,
    waiver_blocks,
)
from cachectl.keynames.masking import ShowKey
from cachectl.report.model import Block, Document, Heading, Paragraph, Tone
from cachectl.traffic.curve.document import curve_blocks
from cachectl.traffic.document import traffic_blocks
from cachectl.units import format_duration, format_percent, plural


def audit_document(
    audit: Audit, show_key: ShowKey, changes: Sequence[Block] = (), *, everything: bool = False
) -> Document:
    snapshot, traffic = audit.snapshot, audit.snapshot.shown_traffic
    blocks = [
        _headline(audit),
        *coverage(snapshot),
        *changes,
        *finding_blocks(audit, everything),
        *waiver_blocks(audit),
        *keyspace_blocks(audit, show_key, everything),
        *([Heading("Hit rates"), *traffic_blocks(traffic)] if traffic else []),
        *(curve_blocks(snapshot.curve) if snapshot.curve else []),
        *([] if snapshot.dump else server_blocks(snapshot)),
        *unchecked_blocks(audit),
    ]
    return Document(title(snapshot), blocks)


def _headline(audit: Audit) -> Paragraph:
    """Findings in a small part of the server must not pass for a verdict on all of it."""
    snapshot, verdict = audit.snapshot, verdict_block(audit)
    keyspace, elsewhere = snapshot.keyspace, sum(snapshot.other_databases().values())
    if keyspace.mostly_unseen:
        lead = f"{format_percent(keyspace.unseen_share)} of the keys could not be examined."
    elif keyspace.failure or keyspace.interrupted:
        lead = "The audit did not finish."
    elif elsewhere > keyspace.keys:
        lead = f"Most keys are in other databases than {snapshot.db}."
    elif audit.mostly_unchecked and snapshot.dump:
        lead = "Most rules need the server, which a dump does not show."
    elif audit.mostly_unchecked:
        lead = "Most rules could not be checked."
    else:
        return verdict
    tone: Tone = "critical" if audit.reaches("critical") else "warning"
    return Paragraph(f"{lead} In the rest: {verdict.text[0].lower()}{verdict.text[1:]}", tone)


def title(snapshot: Snapshot) -> str:
    first = snapshot.nodes[0]
    if snapshot.dump:
        return f"The dump {snapshot.dump}, database {snapshot.db}"
    product = first.info.product
    if provider := snapshot.paste.provider:
        product = f"{provider.name} ({product})"
    if snapshot.mode == "cluster":
        shards = plural(len(snapshot.nodes) + len(snapshot.unreachable), "shard")
        return f"{product} cluster of {shards} at {snapshot.paste.address.endpoints[0]}"
    replica = " replica" if first.info.text("role") == "slave" else ""
    return f"{product}{replica} at {first.endpoint}, database {snapshot.db}"


def coverage(snapshot: Snapshot) -> Iterator[Paragraph]:
    keyspace, took = snapshot.keyspace, format_duration(round(snapshot.took_s, 1) or 0.1)
    examined, keys = f"{keyspace.examined:,}", plural(keyspace.keys, "key")
    if snapshot.dump:
        saved = datetime.datetime.fromtimestamp(keyspace.forecast.origin_s, datetime.UTC)
        yield Paragraph(
            f"The dump was saved at {saved:%Y-%m-%d %H:%M:%S} UTC, and times count from then. The "
            f"fixes are written for {snapshot.paste.address}. If the dump came from another "
            "server, name that server with -u.",
            "quiet",
        )
    if keyspace.gaps:
        why = "; ".join(keyspace.gaps)
        yield Paragraph(f"Partial report, from {examined} of {keys}: {why}.", "warning")
    elif not keyspace.keys:
        yield Paragraph("This database holds no keys.", "quiet")
    elif keyspace.complete:
        yield Paragraph(f"Examined every key ({examined}) in {took}.", "quiet")
    if keyspace.weight > 1:
        yield Paragraph(
            f"Sampled {examined} of {keys} ({format_percent(1 / keyspace.weight)}) in {took}. "
            "Counts are estimates, and ± gives their 95% margin. A family of under "
            f"{keyspace.smallest_seen:,} keys can be missed. --full examines all.",
            "quiet",
        )
    if others := snapshot.other_databases():
        listed = ", ".join(f"{db} ({plural(count, 'key')})" for db, count in others.items())
        yield Paragraph(
            "Only the eviction rules looked at the other databases. To audit one in full, choose "
            f"it with -n: {listed}."
        )
