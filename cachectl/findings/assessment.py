"""The findings that stand once the config's waivers are applied."""

import datetime
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from cachectl.config import Waiver
from cachectl.findings.rule import SEVERITIES, Finding, Severity, Unchecked
from cachectl.keynames import globs


@dataclass(frozen=True)
class WaiverUse:
    waiver: Waiver
    status: Literal["used", "unused", "expired", "unchecked"]
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Assessment:
    findings: tuple[Finding, ...]  # worst first, without the waived
    unchecked: tuple[Unchecked, ...]
    waivers: tuple[WaiverUse, ...]

    def reaches(self, severity: Severity) -> bool:
        return any(f.severity in SEVERITIES[SEVERITIES.index(severity) :] for f in self.findings)


def apply_waivers(
    findings: Sequence[Finding],
    waivers: Sequence[Waiver],
    doubted: Collection[str],
    today: datetime.date,
) -> tuple[list[Finding], tuple[WaiverUse, ...]]:
    """A waiver of a `doubted` rule, which was not fully checked, is not called unused."""
    uses = []
    for waiver in waivers:
        matched = tuple(finding for finding in findings if _matches(waiver, finding))
        if waiver.until < today:
            uses.append(WaiverUse(waiver, "expired", matched))
        elif matched:
            uses.append(WaiverUse(waiver, "used", matched))
        else:
            uses.append(WaiverUse(waiver, "unchecked" if waiver.rule in doubted else "unused", ()))
    waived = {id(finding) for use in uses if use.status == "used" for finding in use.findings}
    return [finding for finding in findings if id(finding) not in waived], tuple(uses)


def _matches(waiver: Waiver, finding: Finding) -> bool:
    if finding.rule != waiver.rule:
        return False
    if waiver.url is not None:
        start, url = waiver.url.removesuffix("*"), finding.url or ""
        return url == start or (start != waiver.url and url.startswith(start))
    return waiver.family in (None, finding.family) or (
        finding.family is not None and globs.covers(waiver.family or "", finding.family)
    )
