"""What is done with row changes, wherever they come from: filters, evictions and sweeps."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from cachectl.follow import keys, state, sweeps, table_health
from cachectl.follow.changes import Batch, Tables
from cachectl.follow.colon_values import ColonRecorder
from cachectl.follow.evictor import Evictor
from cachectl.follow.filter_keeper import FilterKeeper, Upkeep
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.state import Followed, Installation
from cachectl.follow.sweeper import Sweeper
from cachectl.follow.sweeps import Sweep
from cachectl.protocol.names import tag_key
from cachectl.servers.postgres import Connection
from cachectl.servers.topology import Deployment

log = logging.getLogger("cachectl.follow")


@dataclass(frozen=True)
class FollowOptions:
    poll_s: float
    lease_s: float
    max_load: float
    allow_eviction: bool = False
    sweep_keys_per_s: int = 2000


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
        self._db, self._metrics = db, metrics
        self.evictor = Evictor(deployment, state.read(db).installation)
        self.filters = FilterKeeper(db, deployment, options.lease_s, rebuilder, metrics)
        self.sweeper = Sweeper(
            db, deployment, self.evictor, options.max_load, options.sweep_keys_per_s, metrics
        )
        self._colons = ColonRecorder(db)
        # By table, as of the last check that found it: its columns' kinds, and those recorded.
        self._columns: dict[str, tuple[keys.Kinds, set[str]]] = {}

    def start(self, found: Installation) -> None:
        loser = self.evictor.who_went_back(found)
        if loser and (due := sweeps.of_every_row(*found.tables)):
            log.warning("%s has lost writes, so all keys of the followed tables are evicted", loser)
            # Later marks wipe out the evidence, so this commit must not be lost.
            self._db.execute("SET LOCAL synchronous_commit = local")
            sweeps.enqueue(self._db, due)

    def stop(self) -> None:
        self.sweeper.stop()
        self.filters.stop()

    def apply(
        self, found: Installation, batches: Sequence[Batch], check: Upkeep | None
    ) -> set[str]:
        """With a `check` it also renews leases, and returns the filters' problems."""
        if check:
            self._learn_columns(found, check.tables)
            self.sweeper.wake()
        # In this order, or a reader that misses an evicted key would be turned away.
        problems = self.filters.update(found, batches, check)
        self._evict(found, batches)
        return problems

    def _learn_columns(self, found: Installation, tables: Tables) -> None:
        for followed in found.tables:
            if table := tables.get(followed.key):
                recorded = table_health.recorded_columns(followed, table)
                self._columns[followed.id] = keys.kinds_of(table), recorded

    def _evict(self, found: Installation, batches: Sequence[Batch]) -> None:
        stale: set[str] = set()
        due: set[Sweep] = set()
        for followed in found.tables:
            self._collect(followed, batches, stale, due)
        if stale or due:
            self._metrics.evicted.inc(self.evictor.evict(stale))
            self.evictor.count_batch()
        if due:
            sweeps.enqueue(self._db, due)
            self.sweeper.wake()

    def _collect(
        self, followed: Followed, batches: Sequence[Batch], stale: set[str], due: set[Sweep]
    ) -> None:
        shares = [batch.by_table[followed.id] for batch in batches if followed.id in batch.by_table]
        if any(changes.truncated for changes in shares):
            log.warning("%s was truncated, so all of its keys are evicted", followed.label)
            due |= sweeps.of_every_row(followed)
        rows = [row for changes in shares for row in changes.rows()]
        kinds, recorded = self._columns.get(followed.id, ({}, set()))
        self._colons.note(followed, kinds, rows)
        for template in map(keys.parse, followed.evict):
            heads, complete = template.heads_of(rows, kinds)
            # Written while a column was away. One that is still away is swept for when it is back.
            if not complete and recorded.issuperset(template.columns):
                due.add(Sweep(followed.id, template.text, None))
            if template.is_tag:
                stale.update(map(tag_key, heads))
            elif template.needs_a_walk:
                due.update(Sweep(followed.id, template.text, template.stored(h)) for h in heads)
            else:
                stale.update(heads)
