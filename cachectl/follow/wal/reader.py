"""Turns a started stream into batches, and knows how far it has got."""

import time
from collections.abc import Callable, Sequence

from cachectl.follow.changes import TableChanges
from cachectl.follow.state import Followed
from cachectl.follow.wal import pgoutput
from cachectl.follow.wal.pgoutput import BODY, RowDecoder, RowLayout
from cachectl.follow.wal.stream import WalStream

_ASK_EVERY_S = 0.005
_LOOK_AGAIN_S = 0.001
_MOST_SKIPPED = 20_000  # messages with no row in them, between two looks at the clock


class VisibleCommits:
    """Which transactions had ended. The stream has only the low 32 bits of their ids."""

    def __init__(self, text: str) -> None:
        _, end, running = text.split(":")
        self._end = int(end)
        self._running = {int(xid) % 2**32 for xid in running.split(",") if xid}

    def sees(self, xid: int) -> bool:
        return 0 < (self._end - xid) % 2**32 < 2**31 and xid not in self._running


class WalReader:
    """A commit reaches the WAL before queries see it: much before, if it waits for a standby.

    A key evicted then would be filled with the old row again, so its changes are held back.
    """

    def __init__(
        self,
        stream: WalStream,
        position: int,
        snapshot: Callable[[], str],
        followers_of: Callable[[int], Sequence[str]],
    ) -> None:
        self._stream, self._take_snapshot, self._followers_of = stream, snapshot, followers_of
        self.position = position  # every commit before it has been handed out
        self.confirmed = 0
        self.held_since: float | None = None  # while the next change is not yet visible
        self._next: bytes | None = None
        self._in_transaction = False
        self._unseen_xid: int | None = None
        self._snapshot: VisibleCommits | None = None
        self._layouts: dict[int, RowLayout] = {}
        self._tables: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        self._decoders: dict[int, list[tuple[str, RowDecoder]]] = {}
        self._met: set[int] = set()
        self.strangers: list[frozenset[str]] = []  # of the last `take`, as `Batch` has them

    def has_change(self, horizon: int | None = None, patience_s: float = 0) -> bool:
        """With a `horizon` it waits to get there, and then says no."""
        deadline, asked_at = time.monotonic() + patience_s, time.monotonic()
        while not self._skip_to_a_change(horizon):
            now = time.monotonic()
            if horizon is None or self.position >= horizon or now >= deadline:
                return False
            if self.held_since:
                time.sleep(max(_LOOK_AGAIN_S, min((now - self.held_since) / 4, deadline - now)))
            elif now - asked_at < _ASK_EVERY_S:
                self._stream.wait(min(_ASK_EVERY_S, deadline - now))
            else:  # a server that is busy with other tables does not say how far it is
                asked_at = now
                self.report(wants_reply=True)
        return True

    def take(
        self, tables: Sequence[Followed], most: int, horizon: int | None, patience_s: float
    ) -> tuple[dict[str, TableChanges], int]:
        """By table, and how many. A large transaction is cut into several batches."""
        if (wanted := {t.id: (t.columns, t.ignored) for t in tables}) != self._tables:
            self._tables, self._decoders = wanted, {}
        # A table that nobody follows may get its name back.
        self._decoders = {oid: each for oid, each in self._decoders.items() if each}
        self.strangers = []
        by_table = {table_id: TableChanges() for table_id in wanted}
        count, deadline, read = 0, time.monotonic() + patience_s, self._stream.read
        while count < most and self.has_change(horizon, deadline - time.monotonic()):
            message, self._next = self._next, None
            assert message is not None
            head, decoders = message[BODY : BODY + 5], self._add(message, by_table)
            count += 1
            # Most of a backlog is a run of one kind of change to one table.
            while decoders and count < most and (message := read()):
                if message[BODY : BODY + 5] != head:
                    self._next = message
                    break
                for table_id, decoder in decoders:
                    decoder.add(message, by_table[table_id])
                count += 1
        self._snapshot = None  # an old one would misjudge ids that have wrapped around
        return by_table, count

    def report(self, *, wants_reply: bool = False) -> None:
        self._stream.report(self.confirmed, wants_reply=wants_reply)

    def _add(
        self, message: bytes, by_table: dict[str, TableChanges]
    ) -> list[tuple[str, RowDecoder]]:
        if message[BODY] == pgoutput.TRUNCATE:
            for oid in pgoutput.truncated_oids(message):
                for table_id, _ in self._decoders_of(oid):
                    by_table[table_id].truncated = True
            return []
        decoders = self._decoders_of(pgoutput.relation_oid(message))
        for table_id, decoder in decoders:
            decoder.add(message, by_table[table_id])
        return decoders

    def _decoders_of(self, oid: int) -> list[tuple[str, RowDecoder]]:
        if oid not in self._decoders:
            self._decoders[oid] = [
                (table_id, RowDecoder(self._layouts[oid], *self._tables[table_id]))
                for table_id in self._followers_of(oid)
                if table_id in self._tables
            ]
            if not self._decoders[oid] and oid not in self._met:
                self.strangers.append(frozenset(self._layouts[oid].names))
            self._met.add(oid)
        return self._decoders[oid]

    def _skip_to_a_change(self, horizon: int | None) -> bool:
        for _ in range(_MOST_SKIPPED):
            if horizon is not None and self.position >= horizon:
                return False
            message, self._next = self._next or self._stream.read(), None
            if message is None:
                return False
            if message[0] == pgoutput.KEEPALIVE:
                reached, wants_reply = pgoutput.keepalive(message)
                if not self._in_transaction:
                    self.position = max(self.position, reached)
                if wants_reply:
                    self.report()
            elif (kind := message[BODY]) in pgoutput.CHANGES:
                self._next = message
                return self._is_visible()
            elif kind == pgoutput.BEGIN:
                self._in_transaction, self._unseen_xid = True, pgoutput.begun_xid(message)
            elif kind == pgoutput.COMMIT:
                self._in_transaction = False
                self.position = max(self.position, pgoutput.commit_end(message))
            elif kind == pgoutput.RELATION:
                oid = pgoutput.relation_oid(message)
                self._layouts[oid] = RowLayout.parse(message)
                self._decoders.pop(oid, None)
        return False

    def _is_visible(self) -> bool:
        if (xid := self._unseen_xid) is None:
            return True
        if not (self._snapshot and self._snapshot.sees(xid)):
            self._snapshot = VisibleCommits(self._take_snapshot())
            if not self._snapshot.sees(xid):
                self.held_since = self.held_since or time.monotonic()
                return False
        self._unseen_xid = self.held_since = None
        return True
