"""Decodes version 1 of pgoutput's messages. It does no I/O.

Each comes inside a replication message, whose header ends at `BODY`.
"""

import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cachectl.follow.changes import TableChanges
from cachectl.follow.keys import Row

KEEPALIVE = ord("k")
BODY = 25
BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE = b"BCRIUDT"
CHANGES = frozenset((INSERT, UPDATE, DELETE, TRUNCATE))
_NEW, _WHOLE_OLD, _TEXT, _NULL = b"NOtn"
_int32 = struct.Struct(">I").unpack_from
_int64 = struct.Struct(">Q").unpack_from

_UNCHANGED = b"\0"  # a large value that is not sent again; no text holds this byte
_Values = list[bytes | None]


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
class Layout:
    """A table's columns, as they were when the changes that follow were made."""

    names: tuple[str, ...]
    identity: frozenset[str]  # those whose old values are logged

    @classmethod
    def parse(cls, message: bytes) -> "Layout":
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

    def __init__(self, layout: Layout, wanted: Collection[str], ignored: Collection[str]) -> None:
        places = list(enumerate(layout.names))
        self._wanted = [(place, name) for place, name in places if name in wanted]
        self._in_identity = [pair for pair in self._wanted if pair[1] in layout.identity]
        self._compared = [place for place, name in places if name not in ignored] if ignored else []
        self._all = len(places)
        self._enough = max((place + 1 for place, _ in self._wanted), default=0)

    def add(self, message: bytes, changes: TableChanges) -> None:
        kind, part = message[BODY], message[BODY + 5]
        if kind == INSERT:
            changes.inserted.append(_row(_values(message, BODY + 6, self._enough)[0], self._wanted))
            return
        known = self._wanted if part == _WHOLE_OLD else self._in_identity
        if kind == DELETE:
            changes.deleted.append(_row(_values(message, BODY + 6, self._enough)[0], known))
        elif part == _NEW:  # its identity is as it was
            new, _ = _values(message, BODY + 6, self._enough)
            changes.updated.append((_row(new, known), _row(new, self._wanted)))
        else:
            old, at = _values(message, BODY + 6, self._all)
            new, _ = _values(message, at + 1, self._all)
            compared = self._compared if part == _WHOLE_OLD else []
            if compared and all(new[place] in (old[place], _UNCHANGED) for place in compared):
                return
            before = _row(old, known)
            changes.updated.append((before, {**before, **_row(new, self._wanted)}))


def _values(message: bytes, at: int, count: int) -> tuple[_Values, int]:
    """A tuple's first values, and where they end."""
    values: _Values = []
    at += 2
    for _ in range(count):
        kind = message[at]
        if kind == _TEXT:
            start = at + 5
            at = start + _int32(message, at + 1)[0]
            values.append(message[start:at])
        else:
            values.append(None if kind == _NULL else _UNCHANGED)
            at += 1
    return values, at


def _row(values: _Values, columns: Sequence[tuple[int, str]]) -> Row:
    row: dict[str, str | None] = {}
    for place, name in columns:
        if (value := values[place]) is not _UNCHANGED:
            row[name] = None if value is None else value.decode()
    return row
