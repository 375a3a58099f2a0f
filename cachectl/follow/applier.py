"""What is done with row changes, wherever they come from: filters, evictions and sweeps."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import msgspec

from cachectl.bloom.draft import is_vacant
from cachectl.bloom.store import FilterStore
from cachectl.follow import filter_upkeep, keys, state, sweeps, table_health
from cachectl.follow.changes import Batch, TableChanges, Tables
from cachectl.follow.colon_values import ColonRecorder
from cachectl.follow.evictor import Evictor
from cachectl.follow.filter_upkeep import Id
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.removals import Removals
from cachectl.follow.state import SQL, Followed, Installation, KeptFilter
from cachectl.follow.sweeps import Sweep
from cachectl.protocol.filters.commands import Generations
from cachectl.protocol.filters.layout import Filter, FilterKeys
from cachectl.protocol.names import tag_key
from cachectl.servers.postgres import Connection, scalar
from cachectl.servers.topology import Deployment

log = logging.getLogger("cachectl.follow")


@dataclass(frozen=True)
class FollowOptions:
    poll_s: float
    lease_s: float
    max_load: float
    allow_eviction: bool = False


@dataclass(frozen=True)
class Upkeep:
    """What the follower reads twice a second, to find what no row change shows."""

    filters: dict[str, Generations]  # from before the batches: a lease vouches for that moment
    tables: Tables  # from after them
    caught_up: bool


class Applier:
    """Everything that `apply` does is safe to repeat."""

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
        self._colons = ColonRecorder(db)
        self._stores: dict[str, FilterStore] = {}
        self._kinds: dict[str, keys.Kinds] = {}
        self._recorded: dict[str, set[str]] = {}
        self._checked: set[tuple[str, str]] = set()
        self._removals: dict[str, Removals] = {}
        self._whole: set[str] = set()  # the filters that have had every add since their last check
        self._walk: Iterator[int] | None = None
        self._sweeps_wait = False

    def knows(self, found: Installation) -> bool:
        return all((followed.id, followed.source) in self._checked for followed in found.tables)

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
        self._removals.clear()

    def moments(self) -> dict[str, int]:
        """By filter, for `confirm`. Read them before looking for changes."""
        return {name: self._redis_time_ms(name) for name in self._whole}

    def confirm(self, moments_ms: dict[str, int]) -> None:
        """A full server may refuse, and guards then let requests through."""
        for name in moments_ms.keys() & self._whole:
            store = self._store(name)
            store.node.link.attempt("SET", store.keys.confirmed, moments_ms[name], "PX", 1000)

    def read_filters(self, found: Installation) -> dict[str, Generations]:
        names = [kept.name for followed in found.tables for kept in followed.filters]
        self.evictor.ping()
        return {name: self._store(name).read() for name in names}

    def apply(
        self, found: Installation, batches: Sequence[Batch], check: Upkeep | None
    ) -> set[str]:
        """With a `check` it also judges tables, renews leases, and returns the problems."""
        due: set[Sweep] = set()
        if check:
            due |= self._notice_changes(found, check.tables)
            self._whole.clear()
        problems: set[str] = set()
        stale: set[str] = set()
        for followed in found.tables:
            # Worked out while Redis adds to a filter, if there is one.
            collect = cache(partial(self._collect, found, followed, batches, stale, due))
            # Filters first, or a reader that misses the evicted key would be turned away.
            for kept in followed.filters:
                ids = self._new_ids(followed, kept, batches)
                problems |= self._keep(found, followed, kept, ids, check, collect)
            collect()
            if check:
                broken = table_health.problems(followed, check.tables.get(followed.key), found)
                problems.update(f"{followed.label}: {problem}" for problem in broken)
        if stale or due:
            self._metrics.evicted.inc(self.evictor.evict(stale))
            self.evictor.count_batch()
        if due:
            sweeps.enqueue(self._db, due)
        self._sweeps_wait |= bool(check or due)
        return problems

    def lower_counters(self) -> bool:
        """Only between transactions. Whether there are more."""
        return sum(each.lower(self._store(name)) for name, each in self._removals.items()) > 0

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

    def _new_ids(self, followed: Followed, kept: KeptFilter, batches: Sequence[Batch]) -> list[Id]:
        """Also notes the ids that went."""
        removals = self._removals.pop(kept.name, None)
        if kept.lowering:
            if not removals or removals.generation != kept.lowering:
                removals = Removals(kept.lowering)
            self._removals[kept.name] = removals
        ids: list[Id] = []
        for batch in batches:
            came, went = filter_upkeep.key_changes(
                kept, batch.by_table.get(followed.id) or TableChanges()
            )
            ids += came
            # While a table moves, both sources report its deletes.
            if removals and batch.source == followed.source:
                if batch.repeats:
                    removals.forget_waiting()
                removals.note(went)
        return ids

    def _keep(
        self,
        found: Installation,
        followed: Followed,
        kept: KeptFilter,
        ids: Sequence[Id],
        check: Upkeep | None,
        meanwhile: Callable[[], object],
    ) -> set[str]:
        """Returns the filter's problems."""
        after, problem = kept, None
        if check:
            after, problem = self._check_filter(found, followed, kept, ids, check)
        elif ids:
            after = filter_upkeep.apply(self._store(kept.name), kept, ids, None, 0, meanwhile)
        if after.epoch != kept.epoch:
            self._whole.discard(kept.name)
            self._removals.pop(kept.name, None)
        if after != kept:
            self._db.execute(SQL["save_filter"], asdict(after))
        if found.version > 1 and (after.counting, after.lowering) != (kept.counting, kept.lowering):
            self._db.execute(SQL["save_counting"], asdict(after))
        return {f"the filter '{kept.name}' of {followed.label}: {problem}"} if problem else set()

    def _check_filter(
        self,
        found: Installation,
        followed: Followed,
        kept: KeptFilter,
        ids: Sequence[Id],
        check: Upkeep,
    ) -> tuple[KeptFilter, str | None]:
        store, table = self._store(kept.name), check.tables.get(followed.key)
        before, removals = check.filters.get(kept.name), self._removals.get(kept.name)
        capture = table_health.capture(followed, kept, table, found)
        lease_ms = round(self._options.lease_s * 1000)
        until_ms = before.now_ms + lease_ms if before and check.caught_up else 0
        review = filter_upkeep.review(
            store, filter_upkeep.apply(store, kept, ids, capture, until_ms), table, capture
        )
        after, live = review.kept, before.live if before else None
        self._metrics.lease(kept.name, review.lease_left_s)
        because = review.rebuild_because
        if review.lease_left_s and not review.problem:
            self._whole.add(kept.name)
            if check.caught_up and isinstance(live, Filter) and live.capture == capture:
                after = replace(after, lowering=live.generation if live.shape.counting else None)
                if removals and removals.generation == live.generation:
                    removals.clear_to_lower(live)
                    if removals.overflowed and not because and is_vacant(store):
                        because = "many of its rows were deleted at once"
        if table and because:
            self._rebuilder.request(table, after, because)
        return after, review.problem

    def _collect(
        self,
        found: Installation,
        followed: Followed,
        batches: Sequence[Batch],
        stale: set[str],
        due: set[Sweep],
    ) -> None:
        shares = [batch.by_table[followed.id] for batch in batches if followed.id in batch.by_table]
        if any(changes.truncated for changes in shares):
            log.warning("%s was truncated, so all of its keys are evicted", followed.label)
            due |= sweeps.of_every_row(followed)
        rows, kinds = (
            [row for changes in shares for row in changes.rows()],
            self._kinds[followed.id],
        )
        if found.version > 1:
            self._colons.note(followed, kinds, rows)
        for template in map(keys.parse, followed.evict):
            heads, complete = template.heads_of(rows, kinds)
            # Written while a column was away. One that is still away is swept for when it is back.
            if not complete and self._recorded[followed.id].issuperset(template.columns):
                due.add(Sweep(followed.id, template.text, None))
            if template.is_tag:
                stale.update(map(tag_key, heads))
            elif template.glob:
                due.update(Sweep(followed.id, template.text, head) for head in heads)
            else:
                stale.update(heads)

    def _notice_changes(self, found: Installation, tables: Tables) -> set[Sweep]:
        seen = table_health.last_seen(self._db)
        self._checked = {(followed.id, followed.source) for followed in found.tables}
        due: set[Sweep] = set()
        for followed in found.tables:
            self._kinds.setdefault(followed.id, {})
            self._recorded.setdefault(followed.id, set())
            if not (table := tables.get(followed.key)):
                continue
            self._kinds[followed.id] = keys.kinds_of(table)
            self._recorded[followed.id] = table_health.recorded_columns(followed, table)
            now, before = table_health.storage(followed, table, found), seen.get(followed.id)
            if before == now:
                continue
            self._db.execute(SQL["save_seen"], [msgspec.json.encode(now).decode(), followed.id])
            if change := before and table_health.change(before, now):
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
