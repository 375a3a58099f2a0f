"""Finds the changes that bring no row: those of DDL, and those of a Postgres that lost commits.

It compares each table's fingerprint with the last one, which is saved in the same transaction as
the sweep and the rebuild that a difference calls for.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cachectl.follow import catalog, fingerprint, keys, seen, state, sweeps, table_health
from cachectl.follow.catalog import CatalogProbe, Versions
from cachectl.follow.changes import Batch, Note, Tables
from cachectl.follow.fingerprint import Disruption, Fingerprint, Gap
from cachectl.follow.seen import Seen
from cachectl.follow.state import SQL, Followed, Installation
from cachectl.follow.wal import health as wal_health
from cachectl.follow.wal import slot
from cachectl.servers.postgres import Connection
from cachectl.servers.postgres_catalog import Relation, describe

log = logging.getLogger("cachectl.follow")

_SHORT_GAP_S = 2
_GAINED_ROWS = Disruption("it gained a partition with rows")


@dataclass(frozen=True)
class Look:
    found: Installation
    tables: Tables
    to_mend: frozenset[Followed] = frozenset()


class Lookout:
    """After a transaction that failed, call `forget`."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._probe: CatalogProbe | None = None
        self._history = "", ""  # and the start of Postgres that it was read after
        self.forget()

    def forget(self) -> None:
        self._versions: Versions | None = None
        self._last: Look | None = None
        self._looked_at = -float("inf")

    def knows(self, found: Installation) -> bool:
        """Whether the same is followed as at the last look."""
        return bool(self._last and _duties(self._last.found) == _duties(found))

    def has_moved(self) -> bool:
        """Whether any DDL has touched a followed table since the last look began."""
        return not self._probe or self._probe.versions(self._db) != self._versions

    def look(self, batches: Sequence[Batch]) -> Look:
        """After the batches are taken, so that no change to a table can slip in between."""
        db, last = self._db, self._last
        versions = self._probe.versions(db) if self._probe else None
        found = state.read(db)
        tables = describe(db, [followed.key for followed in found.tables])
        told = any(batch.tells_of_ddl for batch in batches)
        still = versions == self._versions and self.knows(found) and not told
        if last and still and tables == last.tables:
            look = Look(found, tables, last.to_mend)
        else:
            taken = catalog.fingerprints(db)
            to_mend = frozenset(self._review(found, tables, taken, batches))
            look = Look(state.read(db), tables, to_mend)  # with any new epoch of a filter
            if (probe := CatalogProbe.of(found, taken)) != self._probe:
                self._probe, versions = probe, None  # so the next call looks again
        self._last, self._versions, self._looked_at = look, versions, time.monotonic()
        return look

    def _review(
        self,
        found: Installation,
        tables: Tables,
        taken: dict[str, Fingerprint],
        batches: Sequence[Batch],
    ) -> Iterator[Followed]:
        """Acts on what has changed, and yields the tables to mend."""
        if self._history[1] != found.started:
            self._history = catalog.history(self._db), found.started
        last_seen = seen.read(self._db, taken)
        for followed in found.tables:
            table = tables.get(followed.key)
            now = Seen(
                source=followed.source,
                fingerprint=dict(taken.get(followed.id, {})),
                history=self._history[0],
                whole=not table_health.problems(followed, table, found),
                kinds=keys.followed_kinds(followed, table) if table else {},
            )
            notes = [
                note for each in batches for note in each.notes if note.table_id == followed.id
            ]
            was = last_seen.get(followed.id, now)
            now = _remembering(was, now, notes)
            if not table_health.source_problem(followed, table, found):
                now = replace(now, mendable=False)
            elif table and followed.source == "wal" and wal_health.breaks_writes(table):
                now = replace(now, mendable=True)
            reasons = [*self._reasons(was, now, notes), *_strangers(followed, table, batches)]
            if reasons:
                self._start_over(followed, reasons)
                now = replace(now, dropped_columns={})
            if followed.source == "wal" and self._may_stream_too_little(was, now, notes):
                log.warning(
                    "%s gained a partition, whose changes Postgres 14 may not send", followed.label
                )
                slot.give_up(self._db)
            if now != last_seen.get(followed.id):
                seen.save(self._db, followed.id, now)
            if table and table_health.can_be_mended(followed, table, found, now.mendable):
                yield followed

    def _reasons(self, was: Seen, now: Seen, notes: Sequence[Note]) -> Iterator[Disruption]:
        if was.history and was.history != now.history:
            yield Disruption(
                "Postgres has crashed, failed over or been restored, and may lack commits"
            )
        old, new = was.fingerprint, now.fingerprint
        if was.source != now.source:  # `install` has judged the source that it left
            left = fingerprint.of_its_source(old)
            old = {key: fact for key, fact in old.items() if key not in left}
        gap = self._gap(old, new)
        yield from fingerprint.reasons(old, new, gap, now.source)
        # One that came with no note was created, and so was empty.
        gained = [] if gap is Gap.NOTED else fingerprint.added(old, new, "partition")
        if catalog.any_rows(self._db, gained):
            yield _GAINED_ROWS
        for note in notes:
            yield from fingerprint.reasons(note.before, note.after, Gap.ONE_COMMAND, now.source)
            if note.brought_rows:
                yield _GAINED_ROWS
        for before, after in _steps(was, now, notes):
            for column in fingerprint.added(before, after, "column"):
                if now.dropped_columns.get(column.name, column.id) < column.id:
                    text = f"the column '{column.name}' was replaced"
                    yield Disruption(text, rows_came_or_went=False)
        if now.whole and not was.whole:
            yield Disruption("its changes were not all recorded until now")

    def _may_stream_too_little(self, was: Seen, now: Seen, notes: Sequence[Note]) -> bool:
        """Once Postgres 14 has decoded a change of a table that was no partition, it leaves out
        that table's later changes too. So the WAL from before an ATTACH must not be read again.
        """
        if self._db.info.server_version >= 150_000:
            return False
        steps = [(note.before, note.after) for note in notes]
        if self._gap(was.fingerprint, now.fingerprint) is not Gap.NOTED:
            steps.append((was.fingerprint, now.fingerprint))
        return any(
            fact.kind == "partition" and fact != before.get(key)
            for before, after in steps
            for key, fact in after.items()
        )

    def _gap(self, old: Fingerprint, new: Fingerprint) -> Gap:
        if fingerprint.watcher(old) and fingerprint.watcher(old) == fingerprint.watcher(new):
            return Gap.NOTED
        return Gap.SHORT if time.monotonic() - self._looked_at < _SHORT_GAP_S else Gap.LONG

    def _start_over(self, followed: Followed, reasons: Sequence[Disruption]) -> None:
        outcome = ", so all of its keys are evicted" if followed.evict else ""
        log.warning("%s: %s%s", followed.label, reasons[0].text, outcome)
        sweeps.enqueue(self._db, sweeps.of_every_row(followed))
        if any(reason.rows_came_or_went for reason in reasons):
            self._db.execute(SQL["new_epoch"], [followed.id])


def _steps(was: Seen, now: Seen, notes: Iterable[Note]) -> list[tuple[Fingerprint, Fingerprint]]:
    return [(was.fingerprint, now.fingerprint), *((note.before, note.after) for note in notes)]


def _remembering(was: Seen, now: Seen, notes: Sequence[Note]) -> Seen:
    """`now`, with what later looks need to know of the past."""
    dropped = dict(was.dropped_columns)
    for before, after in _steps(was, now, notes):
        for column in fingerprint.added(after, before, "column"):
            dropped[column.name] = min(column.id, dropped.get(column.name, column.id))
    retyped = any(now.kinds.get(name, kind) != kind for name, kind in was.kinds.items())
    former = [was.kinds] if retyped and was.kinds not in was.former_kinds else []
    replaced = fingerprint.table_oid(was.fingerprint) != fingerprint.table_oid(now.fingerprint)
    # Only the event trigger unpublishes a table in the course of another command.
    let_go = any(fingerprint.added(note.after, note.before, "publication") for note in notes)
    return replace(
        now,
        mendable=was.mendable or replaced or let_go,
        kinds=was.kinds | now.kinds,
        former_kinds=[*was.former_kinds, *former],
        dropped_columns=dropped,
        unswept_since=was.unswept_since,
    )


def _strangers(
    followed: Followed, table: Relation | None, batches: Sequence[Batch]
) -> Iterator[Disruption]:
    """The WAL does not say whose partition a table was, once that is gone."""
    if table and table.kind == "p" and (followed.source == "wal" or followed.leaving_wal):
        strangers = (columns for batch in batches for columns in batch.strangers)
        if any(columns.issuperset(followed.columns) for columns in strangers):
            yield Disruption("rows changed in what may have been one of its partitions")


def _duties(found: Installation) -> list[object]:
    """All that `install` and the sources decide, and nothing that a batch moves."""
    tables = [
        (replace(table, filters=()), [(f.name, f.columns, f.owner) for f in table.filters])
        for table in found.tables
    ]
    return [found.started, found.outbox_file, found.publication, *tables]
