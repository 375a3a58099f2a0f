"""Whether the tables are followed, and the follower keeps up. It changes nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.bloom.health import FilterHealth, health_of
from cachectl.bloom.store import FilterStore
from cachectl.follow import filter_upkeep, state, trigger_health
from cachectl.follow.evictor import Evictor
from cachectl.follow.install import find_followed
from cachectl.follow.live_keys import template_warnings
from cachectl.follow.state import SQL, Followed, Installation, KeptFilter
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.servers.postgres import Connection, scalar
from cachectl.servers.postgres_catalog import Relation, describe
from cachectl.servers.topology import Deployment
from cachectl.units import format_duration

MOST_COUNTED = 1_000_000


@dataclass(frozen=True)
class TableStatus:
    table: str
    followed: bool
    evict: tuple[str, ...] = ()
    filters: tuple[FilterHealth, ...] = ()
    trigger_problems: tuple[str, ...] = ()
    filter_problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Status:
    tables: tuple[TableStatus, ...]
    running: bool = False
    silent_s: float | None = None  # since any follower was heard from
    backlog: int = 0  # counted up to MOST_COUNTED
    lag_s: float = 0
    sweeps: int = 0
    follower_problems: tuple[str, ...] = ()

    @property
    def problems(self) -> list[str]:
        found = list(self.follower_problems)
        for each in self.tables:
            own = [] if each.followed else ["it is not followed"]
            own += [*each.trigger_problems, *each.filter_problems]
            found += [f"{each.table}: {problem}" for problem in own]
        return found

    @property
    def healthy(self) -> bool:
        return not self.problems


def read_status(db: Connection, deployment: Deployment, names: Sequence[str] = ()) -> Status:
    """Of the named tables, or of all that are followed."""
    found = state.find(db)
    if found is None:
        missing = tuple(TableStatus(name, followed=False) for name in names)
        return Status(missing, follower_problems=("no table is followed in this database",))
    asked = {name: find_followed(db, found, name) for name in names}
    chosen = asked or {followed.label: followed for followed in found.tables}
    catalog = describe(db, [followed.key for followed in chosen.values() if followed])
    tables = tuple(
        _table_status(deployment, found, followed, catalog.get(followed.key))
        if followed
        else TableStatus(name, followed=False)
        for name, followed in chosen.items()
    )
    backlog, lag_s = 0, 0.0
    if found.outbox_file:
        backlog, oldest_s = db.execute(SQL["backlog"], [MOST_COUNTED]).fetchall()[0]
        # A row from a long transaction is older than its commit, and a follower is not late for it.
        lag_s = max(min(oldest_s, found.behind_s or oldest_s), 0) if backlog else 0
    promised_s = found.lease_s or state.DEFAULT_LEASE_S
    running = found.leader is not None and (found.silent_s or 0) < max(promised_s, state.TAKEOVER_S)
    problems = []
    if not running:
        problems.append("no follower is running")
    elif lag_s > promised_s:
        problems.append(f"the follower is {format_duration(lag_s)} behind")
    if running and Evictor(deployment, found.installation).has_forgotten(found):
        problems.append(f"the follower's evictions have not reached {deployment.address}")
    sweeps = scalar(db, SQL["count_sweeps"])
    return Status(tables, running, found.silent_s, backlog, lag_s, sweeps, tuple(problems))


def _table_status(
    deployment: Deployment, found: Installation, followed: Followed, table: Relation | None
) -> TableStatus:
    filters, problems = [], []
    for kept in followed.filters:
        store = FilterStore(deployment, FilterKeys(kept.name))
        filters.append(health := health_of(store))
        problem = table and filter_upkeep.conflict(store.read(), kept, table)
        if problem := problem or _lease_problem(health, followed, kept, table, found):
            problems.append(f"the filter '{kept.name}' is not trusted: {problem}")
    broken = tuple(trigger_health.problems(followed, table, found))
    warnings = tuple(template_warnings(deployment, followed.evict, table)) if table else ()
    return TableStatus(
        followed.label, True, followed.evict, tuple(filters), broken, tuple(problems), warnings
    )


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
    if live.capture != trigger_health.capture(followed, kept, table, found):
        return f"it was not built under the triggers as they are now{building}"
    return None if health.lease_left_s else "it has no lease"
