"""Applies the outbox to Redis, a batch and a transaction at a time.

A batch leaves the outbox only when its transaction commits, after Redis has confirmed it. So a
crash repeats work, all of which is safe to repeat.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import msgspec
import psycopg

from cachectl.bloom.layout import FilterKeys
from cachectl.bloom.store import FilterStore
from cachectl.errors import CannotFinish
from cachectl.follow import coverage, keeping, keys, setup, sweeps
from cachectl.follow.evictor import Evictor
from cachectl.follow.metrics import Metrics
from cachectl.follow.rebuilds import Rebuilder
from cachectl.follow.setup import SQL, Followed, KeptFilter, Setup
from cachectl.follow.sweeps import Sweep
from cachectl.servers.postgres import Connection, scalar, transaction
from cachectl.servers.postgres_catalog import Table, TableName, describe
from cachectl.servers.topology import Deployment

log = logging.getLogger("cachectl.follow")

BATCH = 5000
_CHECK_EVERY_S = 0.5
_Row = dict[str, str | None] | None
_decode = msgspec.json.Decoder(list[tuple[str, _Row, _Row]]).decode
_BATCH_SETTINGS: dict[str, str | int] = {
    # The outbox's statistics are always wrong, and most of its pages are dead.
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "jit": "off",
    "synchronous_commit": "off",  # a commit that is lost only repeats its batch
    "lock_timeout": "5s",
    "statement_timeout": "30s",
    "idle_in_transaction_session_timeout": "10s",  # frees the lock of a follower that froze
}


@dataclass(frozen=True)
class Options:
    poll_s: float
    lease_s: float
    max_load: float
    allow_eviction: bool = False


@dataclass
class _Changes:
    """One table's share of a batch."""

    old: list[keys.Row] = field(default_factory=list)
    new: list[keys.Row] = field(default_factory=list)
    truncated: bool = False


class Follower:
    """Lasts as long as its connections do. After any error, make a new one."""

    def __init__(
        self,
        name: str,
        db: Connection,
        deployment: Deployment,
        options: Options,
        rebuilder: Rebuilder,
        metrics: Metrics,
    ) -> None:
        deployment.require_writable()
        self._name, self._db, self._deployment = name, db, deployment
        self._options, self._rebuilder, self._metrics = options, rebuilder, metrics
        self._evictor = Evictor(deployment, setup.read(db).installation)
        self._stores: dict[str, FilterStore] = {}
        self._leading: bool | None = None
        self._check_at = 0.0
        self._resume_after = 0  # spares a long drain the dead index entries behind it
        self._has_outbox = False
        self._announced: list[str] = []
        self._kinds: dict[str, keys.Kinds] = {}
        self._problems: set[str] = set()
        self._walk: Iterator[int] | None = None
        self._sweeps_wait = False

    def poll(self) -> bool:
        """Apply a batch, if there is one. Whether more is waiting."""
        db, checking = self._db, time.monotonic() >= self._check_at
        if not checking and not (self._leading and self._has_outbox and scalar(db, SQL["oldest"])):
            return False
        with transaction(db, "READ COMMITTED", **_BATCH_SETTINGS):
            if not scalar(db, "SELECT pg_try_advisory_xact_lock(%s)", setup.LOCK):
                return False
            found = setup.read(db)
            if found.version != setup.VERSION:
                raise CannotFinish("the schema cachectl is now of another version")
            checking |= any(followed.id not in self._kinds for followed in found.tables)
            if checking:
                self._check_at = time.monotonic() + min(_CHECK_EVERY_S, self._options.lease_s / 4)
            if self._leading and found.leader == self._name:
                return self._apply(found, checking)
            if found.led and found.leader != self._name:
                self._stand_by(found)
                return False
            self._take_over(found)
        self._leading, self._check_at = True, 0
        return True

    def sweep(self) -> bool:
        """Take a step of the waiting sweeps. Whether there may be another."""
        if self._walk is None and self._leading and self._sweeps_wait:
            self._sweeps_wait, load = False, self._options.max_load
            self._walk = sweeps.walk(self._db, self._deployment, self._evictor, self._kinds, load)
        if self._walk is not None:
            if (evicted := next(self._walk, None)) is None:
                self._walk = None
            else:
                self._metrics.evicted.inc(evicted)
        return self._walk is not None

    def resign(self) -> None:
        """Lets a standby take over at once."""
        with contextlib.suppress(psycopg.Error):  # then it does so after a silence
            self._db.execute(SQL["resign"], [self._name])

    def _stand_by(self, found: Setup) -> None:
        if self._leading is not False:
            log.info("Standing by: another follower is at work")
        self._leading, self._walk, self._announced = False, None, []
        self._metrics.leader.set(0)
        self._metrics.keep_up_with(found.behind_s)

    def _take_over(self, found: Setup) -> None:
        self._evictor = Evictor(self._deployment, found.installation)
        forgot = self._evictor.has_forgotten(found)
        if forgot and (due := {s for table in found.tables for s in sweeps.of_every_row(table)}):
            log.warning("Redis has lost writes, so all keys of the followed tables are evicted")
            # Later marks wipe out the evidence, so this commit must not be lost.
            self._db.execute("SET LOCAL synchronous_commit = local")
            sweeps.enqueue(self._db, due)
        self._heartbeat(caught_up=False)
        self._metrics.leader.set(1)

    def _apply(self, found: Setup, checking: bool) -> bool:
        due: set[Sweep] = set()
        tables: dict[TableName, Table] = {}
        began_ms: dict[str, int] = {}
        if checking:
            # The clock first: a lease vouches for what was committed before it was read.
            names = [kept.name for followed in found.tables for kept in followed.filters]
            began_ms = {name: self._redis_time_ms(name) for name in names}
            self._resume_after, self._sweeps_wait = 0, True
            self._evictor.ping()
        from_start = not self._resume_after
        self._has_outbox = found.outbox_file is not None
        changes, full = self._take() if self._has_outbox else ({}, False)
        caught_up = from_start and not full
        if checking:
            # After the batch, so that no change to a table or the outbox can slip in between.
            found = setup.read(self._db)
            tables = describe(self._db, [followed.key for followed in found.tables])
            due |= self._notice_changes(found, tables)

        problems: set[str] = set()
        stale: set[str] = set()
        for followed in found.tables:
            share, table = changes.get(followed.id) or _Changes(), tables.get(followed.key)
            # Filters first, or a reader that misses the evicted key would be turned away.
            for kept in followed.filters:
                capture = coverage.capture(followed, kept, table, found) if checking else None
                until_ms = began_ms.get(kept.name, 0) + round(self._options.lease_s * 1000)
                lease_until_ms = until_ms if checking and caught_up else 0
                problems |= self._keep(followed, kept, table, share, capture, lease_until_ms)
            self._collect(followed, share, stale, due)
            if checking:
                broken = coverage.problems(followed, table, found)
                problems.update(f"{followed.label}: {problem}" for problem in broken)
        if stale or due:
            self._metrics.evicted.inc(self._evictor.evict([key.encode() for key in stale]))
            self._evictor.count_batch()
        if due:
            sweeps.enqueue(self._db, due)
            self._sweeps_wait = True
        if checking:
            self._report(found, problems, full)
        self._heartbeat(caught_up)
        return not caught_up

    def _take(self) -> tuple[dict[str, _Changes], bool]:
        """By table, and whether the batch was full."""
        last, text = self._db.execute(SQL["take"], [self._resume_after, BATCH]).fetchall()[0]
        rows = _decode(text or "[]")
        changes: dict[str, _Changes] = {}
        for table_id, old, new in rows:
            share = changes.get(table_id) or changes.setdefault(table_id, _Changes())
            if old is not None:
                share.old.append(old)
            if new is not None:
                share.new.append(new)
            elif old is None:
                share.truncated = True
        full = len(rows) >= BATCH
        self._resume_after = last if full else 0
        self._metrics.changes.inc(len(rows))
        return changes, full

    def _keep(
        self,
        followed: Followed,
        kept: KeptFilter,
        table: Table | None,
        share: _Changes,
        capture: bytes | None,
        lease_until_ms: int,
    ) -> set[str]:
        """Returns the filter's problems."""
        store, after, problem = self._store(kept.name), kept, None
        if share.new or capture:
            after = keeping.apply(store, kept, share.new, capture, lease_until_ms)
        if capture:
            review = keeping.review(store, after, table, capture)
            after, problem = review.kept, review.problem
            self._metrics.lease(kept.name, review.lease_left_s)
            if table and review.rebuild_because:
                self._rebuilder.request(table, after, review.rebuild_because)
        if after != kept:
            self._db.execute(SQL["save_filter"], asdict(after))
        return {f"the filter '{kept.name}' of {followed.label}: {problem}"} if problem else set()

    def _collect(
        self, followed: Followed, share: _Changes, stale: set[str], due: set[Sweep]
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
            if template.glob:
                due.update(Sweep(followed.id, template.text, head) for head in heads)
            else:
                stale.update(heads)

    def _notice_changes(self, found: Setup, tables: dict[TableName, Table]) -> set[Sweep]:
        seen: dict[str, str] = dict(self._db.execute(SQL["seen"]).fetchall())
        due: set[Sweep] = set()
        for followed in found.tables:
            self._kinds.setdefault(followed.id, {})
            if not (table := tables.get(followed.key)):
                continue
            self._kinds[followed.id] = keys.kinds_of(table)
            now, text = coverage.storage(followed, table, found), seen.get(followed.id)
            before = text and msgspec.json.decode(text, type=coverage.Storage)
            if before == now:
                continue
            self._db.execute(SQL["save_seen"], [msgspec.json.encode(now).decode(), followed.id])
            if change := before and coverage.change(before, now):
                sweep = sweeps.of_every_row(followed) if change.keys_may_be_stale else set()
                outcome = ", so all of its keys are evicted" if sweep else ""
                log.warning("%s: %s%s", followed.label, change.what, outcome)
                due |= sweep
        return due

    def _report(self, found: Setup, problems: set[str], full: bool) -> None:
        if (labels := [followed.label for followed in found.tables]) != self._announced:
            log.info("Following %s", ", ".join(labels))
            self._announced = labels
        for problem in sorted(problems - self._problems):
            log.error("%s", problem)
        if self._problems and not problems:
            log.info("Every table is followed in full again")
        self._problems = problems
        self._metrics.problems.set(len(problems))
        self._metrics.backlog.set(scalar(self._db, SQL["span"]) if full else 0)

    def _heartbeat(self, caught_up: bool) -> None:
        state = {"leader": self._name, "lease_s": self._options.lease_s, "caught_up": caught_up}
        marks = {"batches": self._evictor.batches, "servers": self._evictor.servers}
        self._db.execute(SQL["heartbeat"], state | marks)
        if caught_up:
            self._metrics.keep_up_with(0)

    def _store(self, name: str) -> FilterStore:
        if name not in self._stores:
            self._stores[name] = FilterStore(self._deployment, FilterKeys(name))
        return self._stores[name]

    def _redis_time_ms(self, filter_name: str) -> int:
        seconds, microseconds = self._store(filter_name).node.link.call("TIME")
        return int(seconds) * 1000 + int(microseconds) // 1000
