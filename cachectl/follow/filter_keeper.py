"""Keeps all the followed filters: adds their new ids, and vouches for those that lack none."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from cachectl.bloom.store import FilterStore, Moving
from cachectl.follow import filter_upkeep, table_health
from cachectl.follow.changes import Batch, TableChanges, Tables
from cachectl.follow.filter_upkeep import Id
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.removals import Removals
from cachectl.follow.state import SQL, Followed, Installation, KeptFilter
from cachectl.protocol.filters.commands import Generations, milliseconds
from cachectl.protocol.filters.layout import Filter, FilterKeys
from cachectl.servers.link import pack
from cachectl.servers.postgres import Connection
from cachectl.servers.topology import Deployment

_REST_NOTE_MS = 2000


@dataclass(frozen=True)
class Upkeep:
    """What a check has read. There is one twice a second, and one after any DDL."""

    filters: dict[str, Generations]  # from before the batches: a lease vouches for that moment
    tables: Tables  # from after them
    caught_up: bool


class FilterKeeper:
    def __init__(
        self,
        db: Connection,
        deployment: Deployment,
        lease_s: float,
        rebuilder: Rebuilder,
        metrics: FollowerMetrics,
    ) -> None:
        self._db, self._deployment = db, deployment
        self._lease_s, self._rebuilder, self._metrics = lease_s, rebuilder, metrics
        self._stores: dict[str, FilterStore] = {}
        self._removals: dict[str, Removals] = {}
        self._whole: set[str] = set()  # the filters that have had every add since their last check
        self._unfinished: tuple[KeptFilter, Callable[[], KeptFilter]] | None = None

    def stop(self) -> None:
        self._whole.clear()
        self._removals.clear()
        self._unfinished = None

    def moments(self) -> dict[str, int]:
        """By filter, for `confirm`. Read them before looking for changes."""
        return {name: self._redis_time_ms(name) for name in self._whole}

    def confirm(self, moments_ms: dict[str, int]) -> None:
        """A full server may refuse, and guards then let requests through."""
        for name in moments_ms.keys() & self._whole:
            store = self._store(name)
            # Past any redirect, since the moment is by this node's clock.
            store.node.link.send(pack("SET", store.keys.confirmed, moments_ms[name], "PX", 1000))
            store.node.link.read(1)

    def read(self, found: Installation) -> dict[str, Generations]:
        filters = {}
        for name in (kept.name for followed in found.tables for kept in followed.filters):
            with contextlib.suppress(Moving):
                filters[name] = self._store(name).read()
        return filters

    def start_adding(self, found: Installation, batches: Sequence[Batch]) -> None:
        """Redis may still be at work on the last filter. Call `finish_adding` before using it."""
        for followed in found.tables:
            for kept in followed.filters:
                if ids := self._new_ids(followed, kept, batches):
                    self.finish_adding()
                    finish = filter_upkeep.start_applying(self._store(kept.name), kept, ids)
                    self._unfinished = kept, finish

    def finish_adding(self) -> None:
        if self._unfinished:
            (kept, finish), self._unfinished = self._unfinished, None
            self._save(kept, finish())

    def add_and_check(
        self, found: Installation, batches: Sequence[Batch], check: Upkeep
    ) -> set[str]:
        """Also renews leases and asks for rebuilds. Returns the problems."""
        self._whole.clear()
        problems = set()
        for followed in found.tables:
            for kept in followed.filters:
                ids = self._new_ids(followed, kept, batches)
                after, problem = self._check(found, followed, kept, ids, check)
                self._save(kept, after)
                if problem:
                    problems.add(f"the filter '{kept.name}' of {followed.label}: {problem}")
        return problems

    def lower_counters(self) -> bool:
        """Only between transactions. Whether there are more."""
        return sum(each.lower(self._store(name)) for name, each in self._removals.items()) > 0

    def _save(self, kept: KeptFilter, after: KeptFilter) -> None:
        if after.epoch != kept.epoch:
            self._whole.discard(kept.name)
            self._removals.pop(kept.name, None)
        if after != kept:
            self._db.execute(SQL["save_filter"], asdict(after))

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

    def _check(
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
        lease_ms = round(self._lease_s * 1000)
        until_ms = before.now_ms + lease_ms if before and check.caught_up else 0
        applied = filter_upkeep.start_applying(store, kept, ids, capture, until_ms)()
        try:
            review = filter_upkeep.review(store, applied, table, capture)
        except Moving:
            return (
                applied,
                "its cluster slot is moving to another node, so it is not trusted until the move "
                "ends",
            )
        after, live = review.kept, before.live if before else None
        self._metrics.lease(kept.name, review.lease_left_s)
        because = review.rebuild_because
        # A full server cannot be told that the filter is spoiled, and keeps the old lease.
        if review.lease_left_s and review.is_current and not review.problem:
            self._whole.add(kept.name)
            if check.caught_up and isinstance(live, Filter) and live.capture == capture:
                after = replace(after, lowering=live.generation if live.shape.counting else None)
                if removals and removals.generation == live.generation:
                    removals.clear_to_lower(live)
                    if removals.overflowed and not because and review.is_vacant:
                        because = "many of its rows were deleted at once"
        if table and because and (rest_s := self._rebuilder.request(table, after, because)):
            # For `status`. Each check writes it again, so it goes soon after this follower does.
            until_ms = self._redis_time_ms(kept.name) + round(rest_s * 1000)
            store.node.link.attempt("SET", store.keys.resting, until_ms, "PX", _REST_NOTE_MS)
        return after, review.problem

    def _store(self, name: str) -> FilterStore:
        if name not in self._stores:
            self._stores[name] = FilterStore(self._deployment, FilterKeys(name), patience_s=0)
        return self._stores[name]

    def _redis_time_ms(self, filter_name: str) -> int:
        return milliseconds(self._store(filter_name).node.link.call("TIME"))
