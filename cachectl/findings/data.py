"""An assessment as JSON data."""

from dataclasses import asdict

from cachectl.findings.assessment import Assessment
from cachectl.findings.rule import Finding


def assessment_data(assessment: Assessment) -> dict[str, object]:
    return {
        "findings": [finding_data(finding) for finding in assessment.findings],
        "unchecked": [{"rule": each.rule, "reason": each.reason} for each in assessment.unchecked],
        "waivers": [
            asdict(use.waiver)
            | {"status": use.status, "findings": [finding_data(f) for f in use.findings]}
            for use in assessment.waivers
        ],
    }


def finding_data(finding: Finding) -> dict[str, object]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "message": finding.message,
        "evidence": finding.evidence,
        "advice": finding.advice,
        "fix": "\n".join(finding.fix),
        "family": finding.family,
        "families": finding.families,
        **({"url": finding.url} if finding.url else {}),
    }
