"""An assessment as the cases of a CI report."""

from collections.abc import Sequence
from typing import Literal

from cachectl.findings import causes, fix_lines
from cachectl.findings.assessment import Assessment
from cachectl.findings.rule import SEVERITIES, RuleText, Severity
from cachectl.report.ci import Case, Suite

_LEVELS: dict[Severity, Literal["error", "warning", "note"]] = {
    "critical": "error",
    "warning": "warning",
    "info": "note",
}


def suite_of(
    assessment: Assessment, ran: Sequence[RuleText], command: str, fail_on: Severity, anchor: str
) -> Suite:
    cases = [
        Case(
            finding.rule,
            "failed" if finding.severity in SEVERITIES[SEVERITIES.index(fail_on) :] else "skipped",
            " ".join(causes.statements(finding, None)),
            [finding.advice, *fix_lines.lines_of(finding.fix)],
            _LEVELS[finding.severity],
            [finding.url] if finding.url else finding.families,
        )
        for finding in assessment.findings
    ]
    doubts = [(each.rule, f"Not checked: {each.reason}.") for each in assessment.unchecked]
    doubts += [
        (use.waiver.rule or "", f"Waived until {use.waiver.until}: {use.waiver.reason}")
        for use in assessment.waivers
        if use.status == "used"
    ]
    cases += [Case(rule, "skipped", why, checked=False) for rule, why in doubts]
    named = {case.name for case in cases}
    cases += [Case(rule.id, "passed", "No finding.") for rule in ran if rule.id not in named]
    return Suite(f"cachectl.{command}", cases, {rule.id: rule.what for rule in ran}, anchor)
