"""What has changed since a saved audit: findings that came and went, and growth by family."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from cachectl.audit.drift import Drift, drift_blocks, drifts
from cachectl.audit.judge import Audit
from cachectl.audit.phrases import label
from cachectl.audit.rule import all_rules
from cachectl.audit.saved import SavedAudit, SavedFamily, SavedFinding
from cachectl.findings.data import finding_data
from cachectl.findings.rule import Finding
from cachectl.keyspace.sampling import smallest_seen
from cachectl.report.model import Block, Facts, Heading, Paragraph, Table
from cachectl.units import format_duration, format_size

_MOST_FAMILIES = 10


@dataclass(frozen=True)
class Growth:
    pattern: str
    keys_before: int
    keys: int
    bytes_before: int | None
    bytes: int | None
    within_error: bool  # of the samples

    @property
    def added_bytes(self) -> int | None:
        known = self.bytes is not None and self.bytes_before is not None
        return (self.bytes or 0) - (self.bytes_before or 0) if known else None


@dataclass(frozen=True)
class Comparison:
    old: SavedAudit
    seconds: float
    new: list[Finding]
    resolved: list[SavedFinding]
    unknown: list[SavedFinding]  # gone from the report, but their rule was not fully checked
    growth: list[Growth]  # most first
    drifts: list[Drift]
    cautions: list[str]


def compare(old: SavedAudit, audit: Audit) -> Comparison:
    snapshot, keyspace = audit.snapshot, audit.snapshot.keyspace
    saved = [part for finding in old.findings for part in finding.parts()]
    standing = [part for finding in audit.findings for part in finding.parts or [finding]]
    before = {(finding.rule, finding.family) for finding in saved}
    waived = [finding for use in audit.waivers for finding in use.findings]
    now = {(finding.rule, finding.family) for finding in (*standing, *waived)}
    gone = [finding for finding in saved if (finding.rule, finding.family) not in now]
    doubted = {each.rule for each in audit.unchecked}
    doubted |= {r.id for r in all_rules().values() if "signs" in r.parts and not snapshot.observed}
    then = {family.pattern: family for family in old.keyspace.families}
    present = {
        stats.pattern: SavedFamily(
            stats.pattern, stats.keys, stats.bytes, keyspace.margin(stats.keys)
        )
        for stats in keyspace.families
    }
    # A sample can miss a family of a few keys, which is then within its error.
    weights = (
        old.keyspace.keys / max(old.keyspace.examined, 1) if old.keyspace.sampled else 1,
        keyspace.weight,
    )
    missable = [smallest_seen(weight) if weight > 1 else 0 for weight in weights]
    growth = []
    for pattern in {**present, **then}:
        if (old.partial and pattern not in then) or (keyspace.gaps and pattern not in present):
            continue  # it may be among the keys that were not seen
        first, last = (
            side.get(pattern, SavedFamily(pattern, 0, 0, unseen))
            for side, unseen in zip((then, present), missable, strict=True)
        )
        error = math.hypot(first.keys_margin, last.keys_margin)
        within = bool(error) and abs(last.keys - first.keys) <= error
        growth.append(Growth(pattern, first.keys, last.keys, first.bytes, last.bytes, within))
    cautions = ["One of the two reports is partial."] if old.partial or keyspace.gaps else []
    if old.server.url != snapshot.source:
        cautions.append(f"The saved audit is of {old.server.url}.")
    seconds = keyspace.forecast.origin_s - old.taken_at.timestamp()
    return Comparison(
        old,
        seconds,
        new=[finding for finding in standing if (finding.rule, finding.family) not in before],
        resolved=[finding for finding in gone if finding.rule not in doubted],
        unknown=[finding for finding in gone if finding.rule in doubted],
        growth=sorted(growth, key=lambda g: (-(g.added_bytes or 0), g.keys_before - g.keys)),
        drifts=drifts(old, snapshot, seconds),
        cautions=cautions,
    )


def comparison_data(comparison: Comparison) -> dict[str, object]:
    return {
        "since": comparison.old.taken_at.isoformat(),
        "seconds": comparison.seconds,
        "new": [finding_data(finding) for finding in comparison.new],
        "resolved": [asdict(finding) for finding in comparison.resolved],
        "unknown": [asdict(finding) for finding in comparison.unknown],
        "families": [asdict(growth) for growth in comparison.growth],
        "changes": [asdict(drift) for drift in comparison.drifts],
        "cautions": comparison.cautions,
    }


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    yield Heading(f"Since the audit of {format_duration(max(comparison.seconds, 1))} ago")
    yield from (Paragraph(caution, "warning") for caution in comparison.cautions)
    changes = [
        (title, " ".join(filter(None, (finding.rule, finding.family))))
        for title, findings in (
            ("New", comparison.new),
            ("Resolved", comparison.resolved),
            ("Not checked now", comparison.unknown),
        )
        for finding in findings
    ]
    yield Facts(changes) if changes else Paragraph("No finding is new or resolved.")
    moved = [g for g in comparison.growth if g.added_bytes or g.keys != g.keys_before]
    if len(moved) > _MOST_FAMILIES:
        moved = moved[: _MOST_FAMILIES - 3] + moved[-3:]
    if moved:
        yield Table(("Family", "Keys before", "Now", "Change", "Memory"), list(map(_row, moved)))
    if any(growth.within_error for growth in moved):
        yield Paragraph("~ marks a change so small that it may be sampling error.", "quiet")
    yield from drift_blocks(comparison.drifts)


def _row(growth: Growth) -> tuple[str, ...]:
    added = growth.added_bytes
    return (
        label(growth.pattern),
        f"{growth.keys_before:,}",
        f"{growth.keys:,}",
        f"{'~' if growth.within_error else ''}{growth.keys - growth.keys_before:+,}",
        "?" if added is None else f"{'+' if added >= 0 else ''}{format_size(added)}",
    )
