"""An assessment as blocks of a document."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from cachectl.findings import causes, fix_lines
from cachectl.findings.assessment import Assessment
from cachectl.findings.rule import Finding
from cachectl.report.model import Block, Callout, Facts, Heading, Paragraph, Table
from cachectl.units import plural

_MOST_OF_A_RULE = 5
_LABELS = {"critical": "CRITICAL", "warning": "WARNING", "info": "NOTE"}


def verdict_block(assessment: Assessment) -> Paragraph:
    counts = Counter(finding.severity for finding in assessment.findings)
    parts = [
        *([f"{counts['critical']} critical"] if counts["critical"] else []),
        *([plural(counts["warning"], "warning")] if counts["warning"] else []),
        *([plural(counts["info"], "note")] if counts["info"] else []),
    ]
    unchecked = len({each.rule for each in assessment.unchecked})
    rest = f" {plural(unchecked, 'rule')} could not be fully checked." if unchecked else ""
    if assessment.findings:
        return Paragraph(f"{', '.join(parts)}.{rest}", assessment.findings[0].severity)
    return Paragraph(f"No problems found.{rest}", "good")


def finding_blocks(assessment: Assessment, everything: bool) -> Iterator[Block]:
    for (severity, rule, advice, _), alike in groupby(
        # A header to paste does not say which page it is for.
        assessment.findings,
        key=lambda f: (f.severity, f.rule, f.advice, f.url and f.fix),
    ):
        findings: list[Finding] = list(alike)
        shown = findings if everything else findings[:_MOST_OF_A_RULE]
        most_named = None if everything else causes.MOST_NAMED
        statements = [line for finding in shown for line in causes.statements(finding, most_named)]
        if len(findings) > len(shown):
            statements.append(f"And {len(findings) - len(shown)} more; --all lists them.")
        fix = fix_lines.shown(fix_lines.merged(finding.fix for finding in shown), everything)
        yield Callout(severity, _LABELS[severity], rule, statements, advice, fix)
    if assessment.findings:
        hint = f"'cachectl explain {assessment.findings[0].rule}' explains a rule."
        if any(" CONFIG SET " in line for finding in assessment.findings for line in finding.fix):
            hint += " CONFIG SET lasts until a restart: put the setting in redis.conf too."
        yield Paragraph(hint, "quiet")


def waiver_blocks(assessment: Assessment) -> Iterator[Block]:
    if assessment.waivers:
        yield Heading("Waivers")
        rows = [
            (
                " ".join(filter(None, (use.waiver.rule, use.waiver.family, use.waiver.url))),
                f"hides {len(use.findings)}" if use.status == "used" else use.status,
                str(use.waiver.until),
                use.waiver.reason,
            )
            for use in assessment.waivers
        ]
        yield Table(("Waiver", "Status", "Until", "Reason"), rows, text_columns=4)


def unchecked_blocks(assessment: Assessment) -> Iterator[Block]:
    by_reason: dict[str, list[str]] = {}
    for each in assessment.unchecked:
        by_reason.setdefault(each.reason, []).append(each.rule)
    if by_reason:
        yield Heading("Not checked")
        yield Facts([(", ".join(rules), reason) for reason, rules in by_reason.items()])
