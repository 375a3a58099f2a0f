"""Decodes version 1 of pgoutput's messages. It does no I/O.

Each comes inside a replication message, whose header ends at `BODY`.
"""

import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cachectl.follow.changes import TableChanges

KEEPALIVE = ord("k")
BODY = 25
BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE = b"BCRIUDT"
CHANGES = frozenset((INSERT, UPDATE, DELETE, TRUNCATE))
_NEW, _WHOLE_OLD, _TEXT, _NULL = b"NOtn"
_int32 = struct.Struct(">I").unpack_from
_int64 = struct.Struct(">Q").unpack_from


def keepalive(message: bytes) -> tuple[int, bool]:
    """How far the server has read, and whether it wants an answer."""
    return _int64(message, 1)[0], bool(message[17])


def begun_xid(message: bytes) -> int:
    return int(_int32(message, BODY + 17)[0])


def commit_end(message: bytes) -> int:
    return int(_int64(message, BODY + 10)[0])


def relation_oid(message: bytes) -> int:
    """Of a row's change, or of a description."""
    return int(_int32(message, BODY + 1)[0])


def truncated_oids(message: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f">{_int32(message, BODY + 1)[0]}I", message, BODY + 6)


@dataclass(frozen=True)
class RowLayout:
    """A table's columns, as they were when the changes that follow were made."""

    names: tuple[str, ...]
    identity: frozenset[str]  # those whose old values are logged

    @classmethod
    def parse(cls, message: bytes) -> "RowLayout":
        at = message.index(0, message.index(0, BODY + 5) + 1) + 2  # past its schema and name
        count, at = int.from_bytes(message[at : at + 2]), at + 2
        columns = []
        for _ in range(count):
            end = message.index(0, at + 1)
            columns.append((message[at + 1 : end].decode(), message[at] & 1))
            at = end + 9
        return cls(tuple(name for name, _ in columns), frozenset(n for n, key in columns if key))


class RowDecoder:
    """Keeps the wanted columns of one table's changes. One that is not known is left out."""

    def __init__(
        self, layout: RowLayout, wanted: Collection[str], ignored: Collection[str]
    ) -> None:
        in_identity = layout.identity.intersection(wanted)
        self._wanted, self._in_identity = _only(wanted, layout), _only(in_identity, layout)
        self._all, self._none = layout.names, [None] * len(layout.names)
        self._compared = [name for name in layout.names if name not in ignored] if ignored else []

    def add(self, message: bytes, changes: TableChanges) -> None:
        kind, part, at = message[BODY], message[BODY + 5], BODY + 6
        if kind == INSERT:
            changes.inserted.append(_row(message, at, self._wanted)[0])
            return
        known = self._wanted if part == _WHOLE_OLD else self._in_identity
        old, _ = _row(message, at, known)
        if kind == DELETE:
            changes.deleted.append(old)
            return
        if part != _NEW:  # otherwise its identity is as it was, and there is one tuple
            compared = self._compared if part == _WHOLE_OLD else []
            whole, end = _row(message, at, self._all if compared else self._none)
            at = end + 1
            if compared:
                now = whole | _row(message, at, self._all)[0]
                if all(now.get(name) == whole.get(name) for name in compared):
                    return
        changes.updated.append((old, old | _row(message, at, self._wanted)[0]))


def _only(names: Collection[str], layout: RowLayout) -> list[str | None]:
    """The columns up to the last of these, with None for the others."""
    kept = [name if name in names else None for name in layout.names]
    while kept and kept[-1] is None:
        kept.pop()
    return kept


def _row(message: bytes, at: int, names: Sequence[str | None]) -> tuple[dict[str, str | None], int]:
    """A tuple's first values, and where they end. A large one that is unchanged is not sent."""
    row: dict[str, str | None] = {}
    at += 2
    for name in names:
        kind = message[at]
        if kind == _TEXT:
            start = at + 5
            at = start + _int32(message, at + 1)[0]
            if name:
                row[name] = message[start:at].decode()
        else:
            at += 1
            if name and kind == _NULL:
                row[name] = None
    return row, at
