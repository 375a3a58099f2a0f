"""A rule's page, which `explain`, the docs and the man page all print."""

from collections.abc import Iterable

from cachectl.findings.rule import RuleText
from cachectl.report.model import Block, Document, Paragraph, Table


def rule_blocks(rule: RuleText) -> list[Block]:
    blocks: list[Block] = [
        Paragraph(f"{rule.what} Highest severity: {rule.severity}."),
        Paragraph(f"Why: {rule.why}"),
        Paragraph(f"Fix: {rule.fix}"),
    ]
    if rule.thresholds:
        rows = [(name, t.default, t.meaning) for name, t in rule.thresholds.items()]
        blocks.append(Table((f"[thresholds.{rule.id}]", "Default", "Meaning"), rows, 3))
    return blocks


def rule_data(rule: RuleText) -> dict[str, object]:
    facts = {"severity": rule.severity, "what": rule.what, "why": rule.why, "fix": rule.fix}
    return {"rule": rule.id, **facts, "thresholds": rule.limits({})}


def index_document(rules: Iterable[RuleText]) -> Document:
    rows = [(rule.id, rule.what) for rule in rules]
    return Document("", [Table(("Rule", "Reports that"), rows, text_columns=2)])
