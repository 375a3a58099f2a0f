"""A rule of `audit`. Each is one file in `rules/`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from cachectl.audit import rules
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Limits, RuleText, Verdicts, discover


@dataclass(frozen=True, kw_only=True)
class Rule(RuleText):
    """Give `check`, or `check_node` for what is judged on each shard by itself.

    Neither is called without the INFO `fields` and the snapshot `parts` that it names.
    """

    check: Callable[[Snapshot, Limits], Verdicts] | None = None
    check_node: Callable[[NodeSnapshot, Snapshot, Limits], Verdicts] | None = None
    fields: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


@cache
def all_rules() -> dict[str, Rule]:
    return discover(rules)


def rules_for(snapshot: Snapshot) -> list[Rule]:
    """Those that need the signs of traffic come with --observe."""
    return [rule for rule in all_rules().values() if snapshot.observed or "signs" not in rule.parts]
