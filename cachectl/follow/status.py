"""Whether the tables are followed, and the follower keeps up. It changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.bloom.health import FilterHealth, health_of
from cachectl.bloom.store import FilterStore, Moving
from cachectl.follow import filter_upkeep, live_keys, seen, state, table_health
from cachectl.follow.colon_values import ColonValues
from cachectl.follow.evictor import Evictor
from cachectl.follow.install import find_followed
from cachectl.follow.rebuilds import describe_rest
from cachectl.follow.seen import Seen
from cachectl.follow.state import SQL, Followed, Installation, KeptFilter, SourceName
from cachectl.follow.wal import slot
from cachectl.follow.wal.slot import Slot
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.servers.postgres import Connection, scalar
from cachectl.servers.postgres_catalog import Relation, describe
from cachectl.servers.scan import why_no_scan
from cachectl.servers.topology import Deployment
from cachectl.units import format_duration, format_size

MOST_COUNTED = 1_000_000
_NEAR_THE_LIMIT = 0.8


@dataclass(frozen=True)
class TableStatus:
    table: str
    followed: bool
    evict: tuple[str, ...] = ()
    filters: tuple[FilterHealth, ...] = ()
    source_problems: tuple[str, ...] = ()
    filter_problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    source: SourceName = "outbox"
    unswept_since: str | None = None  # when it was installed on keys that were cached already


@dataclass(frozen=True)
class SlotStatus:
    name: str
    retained_bytes: int
    limit_bytes: int | None


@dataclass(frozen=True)
class Status:
    tables: tuple[TableStatus, ...]
    running: bool = False
    silent_s: float | None = None  # since any follower was heard from
    backlog: int = 0  # counted up to MOST_COUNTED
    lag_s: float = 0
    sweeps: int = 0
    follower_problems: tuple[str, ...] = ()
    slot: SlotStatus | None = None
    abandoned_slots: tuple[SlotStatus, ...] = ()  # of a schema that was dropped by hand
    event_trigger: bool = False

    @property
    def problems(self) -> list[str]:
        found = list(self.follower_problems)
        found += [
            f"nothing reads the slot {each.name}, which keeps {format_size(each.retained_bytes)} "
            f"of WAL; run SELECT pg_drop_replication_slot('{each.name}')"
            for each in self.abandoned_slots
        ]
        for each in self.tables:
            own = [] if each.followed else ["it is not followed"]
            own += [*each.source_problems, *each.filter_problems]
            found += [f"{each.table}: {problem}" for problem in own]
        return found

    @property
    def healthy(self) -> bool:
        return not self.problems


def read_status(db: Connection, deployment: Deployment, names: Sequence[str] = ()) -> Status:
    """Of the named tables, or of all that are followed."""
    found = state.find(db)
    slots = slot.all_slots(db)
    own = slots.pop(found.slot, None) if found else None
    abandoned = tuple(map(_slot_status, slots.values()))
    if found is None:
        missing = tuple(TableStatus(name, followed=False) for name in names)
        return Status(
            missing,
            follower_problems=("no table is followed in this database",),
            abandoned_slots=abandoned,
        )
    asked = {name: find_followed(db, found, name) for name in names}
    chosen = asked or {followed.label: followed for followed in found.tables}
    catalog = describe(db, [followed.key for followed in chosen.values() if followed])
    last_seen = seen.read(db)
    tables = tuple(
        _table_status(db, deployment, found, followed, catalog.get(followed.key), last_seen)
        if followed
        else TableStatus(name, followed=False)
        for name, followed in chosen.items()
    )
    backlog, lag_s = 0, 0.0
    if found.outbox_file:
        backlog, oldest_s = db.execute(SQL["backlog"], [MOST_COUNTED]).fetchall()[0]
        # A row from a long transaction is older than its commit, and a follower is not late for it.
        lag_s = max(min(oldest_s, found.behind_s or oldest_s), 0) if backlog else 0
    if found.uses_wal:  # nothing says how old the next change in the WAL is
        lag_s = max(lag_s, found.behind_s or 0)
    promised_s = found.lease_s or state.DEFAULT_LEASE_S
    running = found.leader is not None and (found.silent_s or 0) < max(promised_s, state.TAKEOVER_S)
    problems = []
    if found.version_problem:
        problems.append(found.version_problem)
    if not running:
        problems.append("no follower is running")
    elif lag_s > promised_s:
        problems.append(f"the follower is {format_duration(lag_s)} behind")
    if running and Evictor(deployment, found.installation).who_went_back(found) == "Redis":
        problems.append(f"the follower's evictions have not reached {deployment.address}")
    if found.uses_wal:
        problems += _wal_problems(db, own, found, running)
    sweeps = scalar(db, SQL["count_sweeps"])
    if sweeps and (why := why_no_scan(deployment.nodes[0].link)):
        problems.append(f"keys are waiting to be evicted by a scan, but the scan cannot run: {why}")
    counts = found.silent_s, backlog, lag_s, sweeps
    slot_statuses = _slot_status(own) if own else None, abandoned
    return Status(
        tables, running, *counts, tuple(problems), *slot_statuses, state.has_event_trigger(db)
    )


def _slot_status(found: Slot) -> SlotStatus:
    return SlotStatus(found.name, found.retained_bytes, found.limit_bytes)


def _wal_problems(
    db: Connection, own: Slot | None, found: Installation, running: bool
) -> list[str]:
    problems = [problem] if (problem := slot.standby_problem(db)) else []
    if why := slot.why_unusable(own, found):
        problems.append(
            f"the replication slot {why}; the follower will make a new slot, and evict every "
            "followed key"
        )
    elif own and running and not own.reader:
        problems.append("the follower does not read the replication slot; its log says why")
    elif own and own.limit_bytes and own.retained_bytes > own.limit_bytes * _NEAR_THE_LIMIT:
        problems.append(
            f"the replication slot keeps {format_size(own.retained_bytes)} of WAL, and Postgres "
            f"will invalidate the slot at {format_size(own.limit_bytes)}"
        )
    return problems


def _table_status(
    db: Connection,
    deployment: Deployment,
    found: Installation,
    followed: Followed,
    table: Relation | None,
    last_seen: dict[str, Seen],
) -> TableStatus:
    filters, problems = [], []
    for kept in followed.filters:
        store = FilterStore(deployment, FilterKeys(kept.name), patience_s=1)
        try:
            filters.append(health := health_of(store))
            problem = table and filter_upkeep.conflict(store.read(), kept, table)
        except Moving as error:
            problems.append(f"{error}, and is not trusted meanwhile")
            continue
        if problem := problem or _lease_problem(health, followed, kept, table, found):
            problems.append(
                f"the filter '{kept.name}' is not trusted: {problem}{_rest(store, health)}"
            )
    broken = tuple(table_health.problems(followed, table, found))
    surveyed = live_keys.survey(deployment, followed.evict, table) if table else {}
    warnings = [each.warning for each in surveyed.values() if each.warning]
    if followed.source == "wal" and followed.has_triggers:
        warnings.append(
            "the table's triggers are still on; once the replication slot exists, run follow "
            "install to drop them"
        )
    if not found.version_problem and ColonValues.read(db, followed.id).are_usual:
        warnings.append(
            "many of the table's values contain a colon, so evicting all its keys removes every "
            "key that fits a template, even a key with extra colons"
        )
    found_problems = broken, tuple(problems), tuple(warnings)
    return TableStatus(
        followed.label,
        True,
        followed.evict,
        tuple(filters),
        *found_problems,
        followed.source,
        last_seen.get(followed.id, Seen()).unswept_since,
    )


def _rest(store: FilterStore, health: FilterHealth) -> str:
    until_ms = store.node.link.attempt("GET", store.keys.resting)
    if not (isinstance(until_ms, bytes) and until_ms.isdigit() and int(until_ms) > health.now_ms):
        return ""
    return f"; {describe_rest((int(until_ms) - health.now_ms) / 1000)}"


def _lease_problem(
    health: FilterHealth,
    followed: Followed,
    kept: KeptFilter,
    table: Relation | None,
    found: Installation,
) -> str | None:
    live, building = health.filter, "; it is being built" if health.building else ""
    if live is None:
        return f"it is {health.state}{building}"
    if live.spoiled:
        return f"{live.spoiled.reason}{building}"
    if live.capture != table_health.capture(followed, kept, table, found):
        return f"it was built before the table or its follow setup last changed{building}"
    return None if health.lease_left_s else "no follower vouches for it (it has no lease)"
