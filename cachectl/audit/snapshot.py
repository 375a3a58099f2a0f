"""Everything that the rules may look at."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from cachectl.bloom.health import FilterHealth
from cachectl.keynames.kinds import Family, Kind, Role
from cachectl.keyspace.summary import FamilySummary, Keyspace
from cachectl.protocol.address import Endpoint
from cachectl.protocol.reports import ClientReport
from cachectl.servers.info import Info, to_number, total
from cachectl.servers.pasteable import Pasteable
from cachectl.servers.policies import Reach, reach_of
from cachectl.traffic.curve.result import Curve
from cachectl.traffic.probes import probe_hits
from cachectl.traffic.result import FamilyTraffic, Signs, Traffic

_HOUSEKEEPING = frozenset(
    {"auth", "dbsize", "hello", "info", "ping", "psync", "pttl", "randomkey", "replconf", "scan"}
    | {"select", "type"}
)


@dataclass(frozen=True)
class Client:
    id: int
    idle_s: int
    output_bytes: int
    flags: str


@dataclass(frozen=True)
class SlowCall:
    """Without its arguments, which hold values."""

    command: str
    age_s: float
    took_s: float


@dataclass(frozen=True)
class CommandLatency:
    command: str
    calls: int
    p50_s: float
    p99_s: float
    p999_s: float


@dataclass(frozen=True)
class Resident:
    """A family in any of the server's databases."""

    db: int
    stats: FamilySummary

    @property
    def family(self) -> Family:
        return self.stats.family


@dataclass(frozen=True)
class NodeSnapshot:
    endpoint: Endpoint
    info: Info
    config: dict[str, str] = field(default_factory=dict)
    clients: tuple[Client, ...] = ()
    slow_calls: tuple[SlowCall, ...] = ()
    cluster: Info = field(default_factory=Info)
    round_trip_s: float = 0.0
    evictions_per_s: float = 0.0
    open_to_anyone: bool = False  # it answered a connection that gave no password
    reached_locally: bool = True
    takes_settings: bool = True  # as far as can be told without changing one
    missing: dict[str, str] = field(default_factory=dict)  # part: why it could not be read
    later_memory: Info | None = None  # INFO memory, read again after the scan
    declared_ram_bytes: float | None = None

    @property
    def memory_readings(self) -> list[Info]:
        """An alarm needs them all, since one large write upsets the figures for some seconds."""
        return [self.info, *filter(None, [self.later_memory])]

    @property
    def ram_bytes(self) -> float | None:
        return self.declared_ram_bytes or self.info.number("total_system_memory")

    @property
    def reach(self) -> Reach | None:
        return reach_of(self.policy)

    @property
    def policy(self) -> str:
        return self.info.text("maxmemory_policy")

    @property
    def limit_bytes(self) -> float:
        return self.info.need("maxmemory")

    @property
    def used_bytes(self) -> float:
        return self.info.need("used_memory")

    @property
    def max_clients(self) -> int | None:
        shown = self.info.number("maxclients") or to_number(self.config.get("maxclients"))
        return int(shown) or None

    @property
    def counts_lookups(self) -> bool:
        return not self.info.lacks("keyspace_hits", "keyspace_misses")

    @property
    def hits(self) -> float:
        """Less the probes of earlier scans."""
        return max(self.info.need("keyspace_hits") - probe_hits(self.info), 0)

    @property
    def misses(self) -> float:
        return self.info.need("keyspace_misses")

    @property
    def hit_rate(self) -> float | None:
        lookups = self.hits + self.misses if self.counts_lookups else 0
        return self.hits / lookups if lookups else None

    def latencies(self) -> list[CommandLatency]:
        """Of the application's commands, busiest first."""
        found = [
            CommandLatency(
                command,
                int(to_number(self.info.record(f"cmdstat_{command}").get("calls"))),
                *(to_number(record.get(name)) / 1e6 for name in ("p50", "p99", "p99.9")),
            )
            for command, record in self.info.records("latency_percentiles_usec_").items()
            if "|" not in command and command not in _HOUSEKEEPING
        ]
        return sorted(found, key=lambda each: -each.calls)

    def databases(self) -> dict[int, dict[str, str]]:
        return {int(n): record for n, record in self.info.records("db").items() if n.isdigit()}


@dataclass(frozen=True)
class Snapshot:
    mode: str
    nodes: tuple[NodeSnapshot, ...]
    keyspace: Keyspace
    paste: Pasteable
    unreachable: tuple[Endpoint, ...] = ()
    unassigned_slots: int = 0
    took_s: float = 0.0
    observed: Traffic | None = None
    reports: tuple[ClientReport, ...] = ()  # of the running cachectl.client processes
    published: tuple[FamilyTraffic, ...] = ()  # their counters, since each began
    filters: tuple[FilterHealth, ...] = ()
    filters_problem: str | None = None
    # The policy and the limit cover every database.
    other_keyspaces: Mapping[int, Keyspace] = field(default_factory=dict)
    unexamined: Mapping[int, str] = field(default_factory=dict)  # database: why
    curve: Curve | None = None
    dump: str | None = None  # the file, if the keys came from one
    # Of observed families whose readers take some hits for misses: what in the value tells them.
    refilled_by: Mapping[str, Literal["version", "time"]] = field(default_factory=dict)
    other_languages: Mapping[str, str] = field(default_factory=dict)  # than Python, by family

    @property
    def shown_traffic(self) -> Traffic | None:
        if self.published and not (self.observed and self.observed.families):
            note = (
                "The counts run from when each cachectl.client process started; other readers are "
                "not seen."
            )
            return Traffic("counters", 0, self.published, notes=(note,))
        return self.observed

    def family_traffic(self) -> list[FamilyTraffic]:
        """Of cache families. The library's own count wins, since it includes in-process hits."""
        observed = self.observed.families if self.observed else ()
        by_pattern = {each.family.pattern: each for each in (*observed, *self.published)}
        return [each for each in by_pattern.values() if each.family.kind == "cache"]

    def signs(self, kinds: tuple[Kind, ...] = ("cache",)) -> Iterator[tuple[FamilyTraffic, Signs]]:
        for each in self.observed.families if self.observed else ():
            if each.signs and each.family.kind in kinds:
                yield each, each.signs

    @property
    def source(self) -> str:
        return self.dump or str(self.paste.address)

    @property
    def db(self) -> int:
        return self.paste.address.db

    def families(self, *roles: Role) -> Iterator[FamilySummary]:
        """Those with one of `roles`, or all of the application's."""
        wanted = set(roles) or set(Role) - {Role.OWN}
        return (stats for stats in self.keyspace.families if stats.family.role in wanted)

    def keyspaces(self) -> dict[int, Keyspace]:
        return {self.db: self.keyspace, **self.other_keyspaces}

    def residents(self) -> Iterator[Resident]:
        """The applications' families, in every database."""
        for db, keyspace in self.keyspaces().items():
            yield from (Resident(db, s) for s in keyspace.families if s.family.role is not Role.OWN)

    @property
    def saw_every_key(self) -> bool:
        return not self.unexamined and all(each.complete for each in self.keyspaces().values())

    @property
    def holds_state(self) -> bool:
        return any(resident.family.role.marked for resident in self.residents())

    @property
    def own_keys_last(self) -> bool:
        """Whether there are Bloom filters or a follower's marks, which have no TTL."""
        families = (stats for each in self.keyspaces().values() for stats in each.families)
        return bool(self.filters) or any(s.family.role is Role.OWN and s.lasting for s in families)

    def total(self, info_field: str) -> float:
        return sum(node.info.need(info_field) for node in self.nodes)

    def total_if_shown(self, info_field: str) -> float | None:
        return total((node.info for node in self.nodes), info_field)

    @property
    def keys_without_ttl(self) -> int | None:
        """By the server's own count, which is exact even when the keys are sampled."""
        if any("info" in node.missing for node in self.nodes) and not self.dump:
            return None
        records = [node.databases().get(self.db, {}) for node in self.nodes]
        if self.keyspace.keys and not any(records):  # its INFO has no such part
            return None
        return sum(int(r.get("keys", 0)) - int(r.get("expires", 0)) for r in records)

    def other_databases(self) -> dict[int, int]:
        keys: dict[int, int] = {}
        for node in self.nodes:
            for db, record in node.databases().items():
                keys[db] = keys.get(db, 0) + int(record.get("keys", 0))
        return {db: count for db, count in keys.items() if db != self.db and count}
