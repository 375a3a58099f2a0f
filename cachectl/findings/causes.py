"""Makes one finding of those that share a cause."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cachectl.findings import fix_lines
from cachectl.findings.rule import SEVERITIES, Finding
from cachectl.units import plural

MOST_NAMED = 6


def by_cause(findings: Sequence[Finding]) -> Iterator[Finding]:
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        sameness = (finding.rule, finding.cause.headline) if finding.cause else id(finding)
        groups.setdefault(sameness, []).append(finding)
    for parts in groups.values():
        yield parts[0] if len(parts) == 1 else _joined(parts)


def _joined(parts: list[Finding]) -> Finding:
    parts = sorted(parts, key=lambda part: -SEVERITIES.index(part.severity))
    first = parts[0]
    shared = {
        name: value
        for name, value in first.evidence.items()
        if all(part.evidence.get(name) == value for part in parts)
    }
    each = [
        {"family": part.family, **{n: v for n, v in part.evidence.items() if n not in shared}}
        for part in parts
    ]
    whole = replace(
        first,
        evidence={**shared, "families": each},
        fix=fix_lines.merged(part.fix for part in parts),
        family=None,
        asks=[stats for part in parts for stats in part.asks],
        parts=parts,
    )
    return replace(whole, message=" ".join(statements(whole, MOST_NAMED)))


def statements(finding: Finding, most_named: int | None) -> list[str]:
    """Its message, with a line for the families of each effect."""
    if not (finding.parts and finding.cause):
        return [finding.message]
    names: dict[str, list[str]] = {}
    for cause in filter(None, (part.cause for part in finding.parts)):
        names.setdefault(cause.effect, []).append(cause.subject)
    count = plural(len(finding.parts), "family", "families")
    lines = (f"{effect}: {listed(each, most_named)}." for effect, each in names.items())
    return [finding.cause.headline.replace("{families}", count), *lines]


def listed(names: list[str], most: int | None) -> str:
    if most is None or len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most} more"
