"""An audit as the cases of a CI report."""

from typing import Literal

from cachectl.audit import causes, fixes
from cachectl.audit.judge import Audit
from cachectl.audit.rule import SEVERITIES, Severity, all_rules
from cachectl.report.ci import Case, Suite

_LEVELS: dict[Severity, Literal["error", "warning", "note"]] = {
    "critical": "error",
    "warning": "warning",
    "info": "note",
}


def audit_suite(audit: Audit, fail_on: Severity, anchor: str) -> Suite:
    cases = [
        Case(
            finding.rule,
            "failed" if finding.severity in SEVERITIES[SEVERITIES.index(fail_on) :] else "skipped",
            " ".join(causes.statements(finding, None)),
            [finding.advice, *fixes.lines_of(finding.fix)],
            _LEVELS[finding.severity],
            finding.families,
        )
        for finding in audit.findings
    ]
    doubts = [(each.rule, f"Not checked: {each.reason}.") for each in audit.unchecked]
    doubts += [
        (use.waiver.rule or "", f"Waived until {use.waiver.until}: {use.waiver.reason}")
        for use in audit.waivers
        if use.status == "used"
    ]
    cases += [Case(rule, "skipped", why, checked=False) for rule, why in doubts]
    named = {case.name for case in cases}
    ran = (r for r in all_rules().values() if audit.snapshot.observed or "signs" not in r.parts)
    cases += [Case(rule.id, "passed", "No finding.") for rule in ran if rule.id not in named]
    return Suite("cachectl.audit", cases, {r.id: r.what for r in all_rules().values()}, anchor)
