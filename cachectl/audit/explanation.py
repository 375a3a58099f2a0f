"""A rule's page, which `explain`, the docs and the man page all print."""

from cachectl.audit.rule import Rule, all_rules
from cachectl.report.model import Block, Document, Paragraph, Table


def rule_blocks(rule: Rule) -> list[Block]:
    blocks: list[Block] = [
        Paragraph(f"{rule.what} At worst: {rule.severity}."),
        Paragraph(f"Why: {rule.why}"),
        Paragraph(f"Fix: {rule.fix}"),
    ]
    if rule.thresholds:
        rows = [(name, t.default, t.meaning) for name, t in rule.thresholds.items()]
        blocks.append(Table((f"[thresholds.{rule.id}]", "Default", "Meaning"), rows, 3))
    return blocks


def rule_data(rule: Rule) -> dict[str, object]:
    facts = {"severity": rule.severity, "what": rule.what, "why": rule.why, "fix": rule.fix}
    return {"rule": rule.id, **facts, "thresholds": rule.limits({})}


def index_document() -> Document:
    rows = [(rule.id, rule.what) for rule in all_rules().values()]
    return Document("", [Table(("Rule", "Reports that"), rows, text_columns=2)])
