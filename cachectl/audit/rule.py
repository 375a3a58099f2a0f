"""What a rule is, and the discovery of the files in `rules/`."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from cachectl.audit import rules
from cachectl.audit.snapshot import NodeSnapshot, Snapshot

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
Limits = Mapping[str, float]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    evidence: Mapping[str, object]
    advice: str
    fix: Sequence[str]  # lines to paste
    family: str | None = None
    rule: str = ""  # filled in by `judge`


@dataclass(frozen=True)
class Unchecked:
    reason: str
    rule: str = ""  # filled in by `judge`


Verdicts = Iterable[Finding | Unchecked]


@dataclass(frozen=True)
class Threshold:
    default: str  # as a user would write it
    parse: Callable[[str], float]
    meaning: str


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Give `check`, or `check_node` for what is judged on each shard by itself.

    Neither is called without the INFO `fields` and the snapshot `parts` that it names.
    """

    id: str
    severity: Severity  # the worst that it reports
    what: str
    why: str
    fix: str
    check: Callable[[Snapshot, Limits], Verdicts] | None = None
    check_node: Callable[[NodeSnapshot, Snapshot, Limits], Verdicts] | None = None
    fields: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    thresholds: Mapping[str, Threshold] = field(default_factory=dict)

    def limits(self, overrides: Limits) -> Limits:
        return {name: t.parse(t.default) for name, t in self.thresholds.items()} | dict(overrides)


@cache
def all_rules() -> dict[str, Rule]:
    modules = pkgutil.iter_modules(rules.__path__, f"{rules.__name__}.")
    found = (importlib.import_module(module.name).RULE for module in modules)
    return {rule.id: rule for rule in found}
