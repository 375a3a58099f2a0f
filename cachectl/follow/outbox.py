"""The outbox table, which triggers fill, as a source of changes."""

import msgspec

from cachectl.follow import catalog
from cachectl.follow.changes import Batch, Note, TableChanges, Tables
from cachectl.follow.keys import Row
from cachectl.follow.metrics import FollowerMetrics
from cachectl.follow.state import SQL, Installation
from cachectl.servers.postgres import Connection, scalar

BATCH = 5000
_NO_TABLE = ""  # the id of a row that is no change to a row, such as a note
_Row = dict[str, str | None] | None
_decode = msgspec.json.Decoder(list[tuple[str, _Row, _Row]]).decode


def _note(before: Row, after: Row) -> Note:
    was, now = (catalog.decode(row["facts"] or "{}") for row in (before, after))
    return Note(before["table"] or "", was, now, after["brought_rows"] == "true")


class Outbox:
    def __init__(self, db: Connection, metrics: FollowerMetrics) -> None:
        self._db, self._metrics = db, metrics
        self._exists = self._gets_rows = False
        self._resume_after = 0  # spares a long drain the dead index entries behind it

    def has_changes(self, *, exact: bool) -> bool:
        if exact and not self._gets_rows:  # spares a flood a query; notes wait for the next check
            return False
        return self._exists and bool(self._resume_after or scalar(self._db, SQL["oldest"]))

    def take(self, installation: Installation, *, checking: bool) -> Batch:
        self._exists = installation.outbox_file is not None
        self._gets_rows = any(table.has_triggers for table in installation.tables)
        after, self._resume_after = 0 if checking else self._resume_after, 0
        if not self._exists:
            return Batch("outbox")
        last, text = self._db.execute(SQL["take"], [after, BATCH]).fetchall()[0]
        rows = _decode(text or "[]")
        by_table: dict[str, TableChanges] = {}
        for table_id, old, new in rows:
            share = by_table.get(table_id) or by_table.setdefault(table_id, TableChanges())
            if old is None and new is None:
                share.truncated = True
            elif old is None and new is not None:
                share.inserted.append(new)
            elif old is not None and new is None:
                share.deleted.append(old)
            elif old is not None and new is not None:
                share.updated.append((old, new))
        notes = [_note(*pair) for pair in by_table.pop(_NO_TABLE, TableChanges()).updated]
        self._resume_after = last if len(rows) >= BATCH else 0
        more = bool(after or self._resume_after)
        return Batch("outbox", by_table, len(rows), not more, more, notes=notes)

    def review(self, installation: Installation, tables: Tables) -> set[str]:
        self._metrics.backlog.set(scalar(self._db, SQL["span"]) if self._resume_after else 0)
        return set()

    def release(self) -> None:
        self._resume_after = 0
