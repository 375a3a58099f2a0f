"""The outbox table, which triggers fill, as a source of changes."""

import msgspec

from cachectl.follow.changes import Batch, TableChanges
from cachectl.follow.state import SQL, Installation
from cachectl.servers.postgres import Connection, scalar

BATCH = 5000
_Row = dict[str, str | None] | None
_decode = msgspec.json.Decoder(list[tuple[str, _Row, _Row]]).decode


class Outbox:
    def __init__(self, db: Connection) -> None:
        self._db = db
        self._exists = False
        self._resume_after = 0  # spares a long drain the dead index entries behind it

    def has_changes(self) -> bool:
        return self._exists and bool(scalar(self._db, SQL["oldest"]))

    def take(self, installation: Installation, *, from_start: bool) -> Batch:
        self._exists = installation.outbox_file is not None
        after, self._resume_after = 0 if from_start else self._resume_after, 0
        if not self._exists:
            return Batch()
        last, text = self._db.execute(SQL["take"], [after, BATCH]).fetchall()[0]
        rows = _decode(text or "[]")
        by_table: dict[str, TableChanges] = {}
        for table_id, old, new in rows:
            share = by_table.get(table_id) or by_table.setdefault(table_id, TableChanges())
            if old is not None:
                share.old.append(old)
            if new is not None:
                share.new.append(new)
            elif old is None:
                share.truncated = True
        self._resume_after = last if len(rows) >= BATCH else 0
        return Batch(by_table, len(rows), caught_up=not (after or self._resume_after))

    def backlog(self) -> int:
        return int(scalar(self._db, SQL["span"])) if self._resume_after else 0
