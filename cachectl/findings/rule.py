"""What every rule has, what it says, and the discovery of rules' files."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

from cachectl.keyspace.summary import FamilySummary

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
Limits = Mapping[str, float]


@dataclass(frozen=True)
class Cause:
    """Findings of a rule that have the same headline are reported as one."""

    headline: str  # `{families}` becomes their number
    effect: str  # the families are listed under their effects
    subject: str  # this family, as it is listed


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    evidence: Mapping[str, object]
    advice: str
    fix: Sequence[str]  # steps that are safe to paste, made with `fix_lines`
    family: str | None = None
    cause: Cause | None = None
    asks: Sequence[FamilySummary] = ()  # whose kinds the fix waits for
    limit_bytes: float | None = None  # the maxmemory that it advises for a shard
    url: str | None = None  # as it is shown
    # `judge` fills these in.
    rule: str = ""
    parts: Sequence["Finding"] = ()

    @property
    def families(self) -> list[str]:
        found = (each.family for each in self.parts or [self])
        return list(dict.fromkeys(family for family in found if family is not None))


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
class RuleText:
    id: str
    severity: Severity  # the worst that it reports
    what: str
    why: str
    fix: str
    thresholds: Mapping[str, Threshold] = field(default_factory=dict)

    def limits(self, overrides: Limits) -> Limits:
        return {name: t.parse(t.default) for name, t in self.thresholds.items()} | dict(overrides)


def discover(package: ModuleType) -> dict[str, Any]:
    """The `RULE` of each file, by its id."""
    modules = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    found = (importlib.import_module(module.name).RULE for module in modules)
    return {rule.id: rule for rule in found}
