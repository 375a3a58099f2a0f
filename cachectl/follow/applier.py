"""What is done with row changes, wherever they come from: filters, evictions and sweeps."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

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


@dataclass
class _Stale:
    keys: set[str] = field(default_factory=set)
    sweeps: set[Sweep] = field(default_factory=set)


class Applier:
    """Everything that it does with a batch is safe to repeat."""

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

    def apply(self, found: Installation, batches: Sequence[Batch]) -> None:
        """Filters come before evictions, or a reader that misses a key would be turned away."""
        self.filters.start_adding(found, batches)
        stale = self._find_stale(found, batches)  # while Redis is at work
        self.filters.finish_adding()
        self._evict(stale)

    def apply_and_check(
        self, found: Installation, batches: Sequence[Batch], check: Upkeep
    ) -> set[str]:
        """In the same order. It also renews leases, and returns the filters' problems."""
        self._learn_columns(found, check.tables)
        problems = self.filters.add_and_check(found, batches, check)
        self._evict(self._find_stale(found, batches))
        self.sweeper.wake()
        return problems

    def _learn_columns(self, found: Installation, tables: Tables) -> None:
        for followed in found.tables:
            if table := tables.get(followed.key):
                recorded = table_health.recorded_columns(followed, table)
                self._columns[followed.id] = keys.kinds_of(table), recorded

    def _evict(self, stale: _Stale) -> None:
        if stale.keys or stale.sweeps:
            self._metrics.evicted.inc(self.evictor.evict(stale.keys))
            self.evictor.count_batch()
        if stale.sweeps:
            sweeps.enqueue(self._db, stale.sweeps)
            self.sweeper.wake()

    def _find_stale(self, found: Installation, batches: Sequence[Batch]) -> _Stale:
        stale = _Stale()
        for followed in found.tables:
            self._collect(followed, batches, stale)
        return stale

    def _collect(self, followed: Followed, batches: Sequence[Batch], stale: _Stale) -> None:
        shares = [batch.by_table[followed.id] for batch in batches if followed.id in batch.by_table]
        if any(changes.truncated for changes in shares):
            log.warning("%s was truncated, so all of its keys are evicted", followed.label)
            stale.sweeps |= sweeps.of_every_row(followed)
        rows = [row for changes in shares for row in changes.rows()]
        kinds, recorded = self._columns.get(followed.id, ({}, set()))
        self._colons.note(followed, kinds, rows)
        for template in map(keys.parse, followed.evict):
            heads, complete = template.heads_of(rows, kinds)
            # Written while a column was away. One that is still away is swept for when it is back.
            if not complete and recorded.issuperset(template.columns):
                stale.sweeps.add(Sweep(followed.id, template.text, None))
            if template.is_tag:
                stale.keys.update(map(tag_key, heads))
            elif template.needs_a_walk:
                stale.sweeps.update(
                    Sweep(followed.id, template.text, template.stored(h)) for h in heads
                )
            else:
                stale.keys.update(heads)
