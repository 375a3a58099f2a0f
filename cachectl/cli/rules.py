"""The rules of every command, for `explain`, the config and the manual."""

from cachectl.audit.rule import all_rules
from cachectl.edge.rule import edge_rules
from cachectl.findings.rule import RuleText


def every_rule() -> dict[str, RuleText]:
    return {**all_rules(), **edge_rules()}
