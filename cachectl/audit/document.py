"""An audit as a document: the verdict and the findings first, then what they rest on."""

import datetime
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from cachectl.audit import causes, fixes
from cachectl.audit.details import keyspace_blocks, server_blocks
from cachectl.audit.judge import Audit
from cachectl.audit.rule import Finding
from cachectl.audit.snapshot import Snapshot
from cachectl.keynames.masking import ShowKey
from cachectl.report.model import Block, Callout, Document, Facts, Heading, Paragraph, Table
from cachectl.traffic.curve.document import curve_blocks
from cachectl.traffic.document import traffic_blocks
from cachectl.units import format_duration, format_percent, plural

_MOST_OF_A_RULE = 5
_LABELS = {"critical": "CRITICAL", "warning": "WARNING", "info": "NOTE"}


def audit_document(
    audit: Audit, show_key: ShowKey, changes: Sequence[Block] = (), *, everything: bool = False
) -> Document:
    snapshot, traffic = audit.snapshot, audit.snapshot.shown_traffic
    blocks = [
        _verdict(audit),
        *coverage(snapshot),
        *changes,
        *_findings(audit, everything),
        *_waivers(audit),
        *keyspace_blocks(audit, show_key, everything),
        *([Heading("Hit rates"), *traffic_blocks(traffic)] if traffic else []),
        *(curve_blocks(snapshot.curve) if snapshot.curve else []),
        *([] if snapshot.dump else server_blocks(snapshot)),
        *_unchecked(audit),
    ]
    return Document(title(snapshot), blocks)


def title(snapshot: Snapshot) -> str:
    first = snapshot.nodes[0]
    if snapshot.dump:
        return f"The dump {snapshot.dump}, database {snapshot.db}"
    if snapshot.mode == "cluster":
        shards = plural(len(snapshot.nodes) + len(snapshot.unreachable), "shard")
        return f"{first.info.product} cluster of {shards} at {snapshot.paste.address.endpoints[0]}"
    replica = " replica" if first.info.text("role") == "slave" else ""
    return f"{first.info.product}{replica} at {first.endpoint}, database {snapshot.db}"


def _verdict(audit: Audit) -> Paragraph:
    counts = Counter(finding.severity for finding in audit.findings)
    parts = [
        *[f"{counts['critical']} critical"] * bool(counts["critical"]),
        *[plural(counts["warning"], "warning")] * bool(counts["warning"]),
        *[plural(counts["info"], "note")] * bool(counts["info"]),
    ]
    unchecked = len({each.rule for each in audit.unchecked})
    rest = f" {plural(unchecked, 'rule')} could not be fully checked." if unchecked else ""
    if audit.findings:
        return Paragraph(f"{', '.join(parts)}.{rest}", audit.findings[0].severity)
    return Paragraph(f"No problems found.{rest}", "good")


def coverage(snapshot: Snapshot) -> Iterator[Paragraph]:
    keyspace, took = snapshot.keyspace, format_duration(round(snapshot.took_s, 1) or 0.1)
    examined, keys = f"{keyspace.examined:,}", plural(keyspace.keys, "key")
    if snapshot.dump:
        saved = datetime.datetime.fromtimestamp(keyspace.forecast.origin_s, datetime.UTC)
        yield Paragraph(
            f"As it was saved, at {saved:%Y-%m-%d %H:%M:%S} UTC; times count from then. The fixes "
            f"are for {snapshot.paste.address}: -u names the server that it came from.",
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
            f"A sample of {examined} of {keys} ({format_percent(1 / keyspace.weight)}), in "
            f"{took}. Counts are estimates (± is 95% confidence), and a family of under "
            f"{keyspace.smallest_seen:,} keys can be missed. --full examines all.",
            "quiet",
        )
    if others := snapshot.other_databases():
        listed = ", ".join(f"{db} ({plural(count, 'key')})" for db, count in others.items())
        yield Paragraph(
            f"Other databases count only towards the eviction policy. For the rest, audit them "
            f"with -n: {listed}."
        )


def _findings(audit: Audit, everything: bool) -> Iterator[Block]:
    for (severity, rule, advice), alike in groupby(
        audit.findings, key=lambda f: (f.severity, f.rule, f.advice)
    ):
        findings: list[Finding] = list(alike)
        shown = findings if everything else findings[:_MOST_OF_A_RULE]
        most_named = None if everything else causes.MOST_NAMED
        statements = [line for finding in shown for line in causes.statements(finding, most_named)]
        if len(findings) > len(shown):
            statements.append(f"And {len(findings) - len(shown)} more; --all lists them.")
        fix = fixes.shown(fixes.merged(finding.fix for finding in shown), everything)
        yield Callout(severity, _LABELS[severity], rule, statements, advice, fix)
    if audit.findings:
        hint = f"'cachectl explain {audit.findings[0].rule}' explains a rule."
        if any(" CONFIG SET " in line for finding in audit.findings for line in finding.fix):
            hint += " CONFIG SET lasts until a restart: put the setting in redis.conf too."
        yield Paragraph(hint, "quiet")


def _waivers(audit: Audit) -> Iterator[Block]:
    if audit.waivers:
        yield Heading("Waivers")
        rows = [
            (
                " ".join(filter(None, (use.waiver.rule, use.waiver.family))),
                f"hides {len(use.findings)}" if use.status == "used" else use.status,
                str(use.waiver.until),
                use.waiver.reason,
            )
            for use in audit.waivers
        ]
        yield Table(("Waiver", "Status", "Until", "Reason"), rows, text_columns=4)


def _unchecked(audit: Audit) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for each in audit.unchecked:
        by_reason.setdefault(each.reason, []).append(each.rule)
    if by_reason:
        yield Heading("Not checked")
        yield Facts([(", ".join(rules), reason) for reason, rules in by_reason.items()])
