"""What a config file can say. `config.file` finds and reads one."""

import datetime
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class DeclaredFamily:
    pattern: str
    kind: Literal["cache", "state", "index", "unknown"] | None = None
    no_ttl_reason: str | None = None
    no_evict_reason: str | None = None


@dataclass(frozen=True)
class Waiver:
    """Of a rule, or else of a whole checklist gate."""

    rule: str | None
    reason: str
    until: datetime.date
    family: str | None = None
    gate: str | None = None
    url: str | None = None  # for a rule of `edge`; a final * stands for any ending


@dataclass(frozen=True)
class Attestation:
    gate: str
    reason: str
    until: datetime.date


@dataclass(frozen=True)
class StaleCheck:
    """A key template and its query, or else a cached function."""

    key: str | None = None
    query: str | None = None
    app: str | None = None
    ignore_fields: tuple[str, ...] = ()
    settle: float | None = None

    @property
    def is_whole(self) -> bool:
        return (bool(self.key), bool(self.query)) == (not self.app,) * 2

    @property
    def name(self) -> str:
        return self.app or self.key or ""


@dataclass(frozen=True)
class Config:
    url: str | None = field(default=None, repr=False)
    dsn: str | None = field(default=None, repr=False)
    families: tuple[DeclaredFamily, ...] = ()
    thresholds: dict[str, dict[str, float]] = field(default_factory=dict)
    waivers: tuple[Waiver, ...] = ()
    attestations: tuple[Attestation, ...] = ()
    critical_tables: tuple[str, ...] | None = None  # None if the config does not say
    metrics_url: str | None = field(default=None, repr=False)
    machine_memory: float | None = None
    stale_checks: tuple[StaleCheck, ...] = ()
    edge_urls: tuple[str, ...] | None = field(default=None, repr=False)
