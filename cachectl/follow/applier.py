"""What is done with row changes, wherever they come from: filters, evictions and sweeps."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import msgspec

from cachectl.bloom.store import FilterStore
from cachectl.follow import filter_upkeep, keys, state, sweeps, trigger_health
from cachectl.follow.changes import Batch, TableChanges
from cachectl.follow.evictor import Evictor
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.state import SQL, Followed, Installation, KeptFilter
from cachectl.follow.sweeps import Sweep
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.protocol.names import tag_key
from cachectl.servers.postgres import Connection, scalar
from cachectl.servers.postgres_catalog import Relation, TableName, describe
from cachectl.servers.topology import Deployment

log = logging.getLogger("cachectl.follow")


@dataclass(frozen=True)
class FollowOptions:
    poll_s: float
    lease_s: float
    max_load: float
    allow_eviction: bool = False


class Applier:
    """Everything that it does is safe to repeat."""

    def __init__(
        self,
        db: Connection,
        deployment: Deployment,
        options: FollowOptions,
        rebuilder: Rebuilder,
        metrics: FollowerMetrics,
    ) -> None:
        self._db, self._deployment = db, deployment
        self._options, self._rebuilder, self._metrics = options, rebuilder, metrics
        self.evictor = Evictor(deployment, state.read(db).installation)
        self._stores: dict[str, FilterStore] = {}
        self._kinds: dict[str, keys.Kinds] = {}
        self._whole: set[str] = set()  # the filters that have had every add since their last check
        self._walk: Iterator[int] | None = None
        self._sweeps_wait = False

    def knows(self, found: Installation) -> bool:
        return all(followed.id in self._kinds for followed in found.tables)

    def start(self, found: Installation) -> None:
        self.evictor = Evictor(self._deployment, found.installation)
        forgot = self.evictor.has_forgotten(found)
        if forgot and (due := {s for table in found.tables for s in sweeps.of_every_row(table)}):
            log.warning("Redis has lost writes, so all keys of the followed tables are evicted")
            # Later marks wipe out the evidence, so this commit must not be lost.
            self._db.execute("SET LOCAL synchronous_commit = local")
            sweeps.enqueue(self._db, due)

    def stop(self) -> None:
        self._walk, self._sweeps_wait = None, False
        self._whole.clear()

    def moments(self) -> dict[str, int]:
        """By filter, for `confirm`. Read them before looking for changes."""
        return {name: self._redis_time_ms(name) for name in self._whole}

    def confirm(self, moments_ms: dict[str, int]) -> None:
        """A full server may refuse, and guards then let requests through."""
        for name in moments_ms.keys() & self._whole:
            store = self._store(name)
            store.node.link.attempt("SET", store.keys.confirmed, moments_ms[name], "PX", 1000)

    def read_clocks(self, found: Installation) -> dict[str, int]:
        """By filter, before the batch is taken: a lease vouches for what was committed by then."""
        names = [kept.name for followed in found.tables for kept in followed.filters]
        self.evictor.ping()
        return {name: self._redis_time_ms(name) for name in names}

    def apply(
        self, found: Installation, batch: Batch, clocks_ms: dict[str, int] | None
    ) -> set[str]:
        """With `clocks_ms` it also checks tables, renews leases, and returns the problems."""
        due: set[Sweep] = set()
        tables: dict[TableName, Relation] = {}
        checking = clocks_ms is not None
        if checking:
            tables = describe(self._db, [followed.key for followed in found.tables])
            due |= self._notice_changes(found, tables)
            self._whole.clear()
        problems: set[str] = set()
        stale: set[str] = set()
        for followed in found.tables:
            share = batch.by_table.get(followed.id) or TableChanges()
            table = tables.get(followed.key)
            # Filters first, or a reader that misses the evicted key would be turned away.
            for kept in followed.filters:
                capture = trigger_health.capture(followed, kept, table, found) if checking else None
                until_ms = (clocks_ms or {}).get(kept.name, 0) + round(self._options.lease_s * 1000)
                lease_until_ms = until_ms if checking and batch.caught_up else 0
                problems |= self._keep(followed, kept, table, share, capture, lease_until_ms)
            self._collect(followed, share, stale, due)
            if checking:
                broken = trigger_health.problems(followed, table, found)
                problems.update(f"{followed.label}: {problem}" for problem in broken)
        if stale or due:
            self._metrics.evicted.inc(self.evictor.evict([key.encode() for key in stale]))
            self.evictor.count_batch()
        if due:
            sweeps.enqueue(self._db, due)
        self._sweeps_wait |= checking or bool(due)
        return problems

    def sweep(self) -> bool:
        """Take a step of the waiting sweeps. Whether there may be another."""
        if self._walk is None and self._sweeps_wait:
            self._sweeps_wait, load = False, self._options.max_load
            self._walk = sweeps.walk(self._db, self._deployment, self.evictor, self._kinds, load)
        if self._walk is not None:
            if (evicted := next(self._walk, None)) is None:
                self._walk = None
            else:
                self._metrics.evicted.inc(evicted)
        return self._walk is not None

    def _keep(
        self,
        followed: Followed,
        kept: KeptFilter,
        table: Relation | None,
        share: TableChanges,
        capture: bytes | None,
        lease_until_ms: int,
    ) -> set[str]:
        """Returns the filter's problems."""
        store, after, problem = self._store(kept.name), kept, None
        if share.new or capture:
            after = filter_upkeep.apply(store, kept, share.new, capture, lease_until_ms)
        if capture:
            review = filter_upkeep.review(store, after, table, capture)
            after, problem = review.kept, review.problem
            self._metrics.lease(kept.name, review.lease_left_s)
            if table and review.rebuild_because:
                self._rebuilder.request(table, after, review.rebuild_because)
            if review.lease_left_s and not problem:
                self._whole.add(kept.name)
        if after.epoch != kept.epoch:
            self._whole.discard(kept.name)
        if after != kept:
            self._db.execute(SQL["save_filter"], asdict(after))
        return {f"the filter '{kept.name}' of {followed.label}: {problem}"} if problem else set()

    def _collect(
        self, followed: Followed, share: TableChanges, stale: set[str], due: set[Sweep]
    ) -> None:
        if share.truncated:
            log.warning("%s was truncated, so all of its keys are evicted", followed.label)
            due |= sweeps.of_every_row(followed)
        rows, kinds = share.old + share.new, self._kinds[followed.id]
        for template in map(keys.parse, followed.evict):
            needed = set(template.columns)
            # Written while a column was away. One that is still away is swept for when it is back.
            if needed <= kinds.keys() and not all(needed <= row.keys() for row in rows):
                due.add(Sweep(followed.id, template.text, None))
            heads = (head for row in rows for head in template.heads(row, kinds))
            if template.is_tag:
                stale.update(map(tag_key, heads))
            elif template.glob:
                due.update(Sweep(followed.id, template.text, head) for head in heads)
            else:
                stale.update(heads)

    def _notice_changes(self, found: Installation, tables: dict[TableName, Relation]) -> set[Sweep]:
        seen: dict[str, str] = dict(self._db.execute(SQL["seen"]).fetchall())
        due: set[Sweep] = set()
        for followed in found.tables:
            self._kinds.setdefault(followed.id, {})
            if not (table := tables.get(followed.key)):
                continue
            self._kinds[followed.id] = keys.kinds_of(table)
            now, text = trigger_health.storage(followed, table, found), seen.get(followed.id)
            before = text and msgspec.json.decode(text, type=trigger_health.Storage)
            if before == now:
                continue
            self._db.execute(SQL["save_seen"], [msgspec.json.encode(now).decode(), followed.id])
            if change := before and trigger_health.change(before, now):
                stale = change.keys_may_be_stale or (
                    change.gained and scalar(self._db, SQL["any_rows"], list(change.gained))
                )
                sweep = sweeps.of_every_row(followed) if stale else set()
                outcome = ", so all of its keys are evicted" if sweep else ""
                log.warning("%s: %s%s", followed.label, change.what, outcome)
                due |= sweep
        return due

    def _store(self, name: str) -> FilterStore:
        if name not in self._stores:
            self._stores[name] = FilterStore(self._deployment, FilterKeys(name))
        return self._stores[name]

    def _redis_time_ms(self, filter_name: str) -> int:
        seconds, microseconds = self._store(filter_name).node.link.call("TIME")
        return int(seconds) * 1000 + int(microseconds) // 1000
