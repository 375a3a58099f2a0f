"""A JSON audit that was saved earlier, as far as a comparison needs it."""

import datetime
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

import msgspec

from cachectl.report.saved import read_report

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=2.0**63)]


@dataclass(frozen=True)
class SavedFinding:
    rule: str
    severity: str
    family: str | None
    message: str
    families: list[str] = field(default_factory=list)

    def parts(self) -> list["SavedFinding"]:
        """One for each family, so that it does not matter how either report grouped them."""
        return [replace(self, family=each, families=[each]) for each in self.families] or [self]


@dataclass(frozen=True)
class _SavedTtls:
    p50: _Seconds
    max: _Seconds


@dataclass(frozen=True)
class SavedFamily:
    pattern: str
    keys: _Count
    bytes: _Count | None
    keys_margin: _Count
    examined: _Count = 0
    without_ttl: _Count = 0
    ttl_seconds: _SavedTtls | None = None


@dataclass(frozen=True)
class _SavedKeyspace:
    families: list[SavedFamily]
    keys: int = 0
    examined: int = 0
    sampled: bool = False


@dataclass(frozen=True)
class _SavedReads:
    pattern: str
    hits: _Count
    misses: _Count


@dataclass(frozen=True)
class _SavedTraffic:
    families: list[_SavedReads]


@dataclass(frozen=True)
class _SavedNode:
    address: str
    hit_rate: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    keyspace_hits: _Count = 0
    keyspace_misses: _Count = 0

    @property
    def hits(self) -> float:
        """Less the probes of earlier audits, as its hit rate is."""
        rate = self.hit_rate or 0
        return self.keyspace_misses * rate / (1 - rate) if rate < 1 else self.keyspace_hits


@dataclass(frozen=True)
class _SavedServer:
    url: str
    nodes: list[_SavedNode] = field(default_factory=list)


@dataclass(frozen=True)
class SavedAudit:
    taken_at: Annotated[datetime.datetime, msgspec.Meta(tz=True)]
    partial: bool
    findings: list[SavedFinding]
    keyspace: _SavedKeyspace
    server: _SavedServer
    traffic: _SavedTraffic | None = None


def read_saved(path: Path) -> SavedAudit:
    how = "Save one with: cachectl audit --format json -o FILE"
    return read_report(path, SavedAudit, "--compare", "a saved audit", how)
