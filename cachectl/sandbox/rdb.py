"""What an RDB file says around its keys: whether it is part of an AOF, and modules' notes."""

import contextlib
import mmap
import re
from pathlib import Path

_HEADER_BYTES, _END_BYTES = 9, 9  # the end is a marker and a checksum
_FIELD, _NOTE, _END = 0xFA, 0xF7, 0xFF
_NOTE_START = bytes([_NOTE, 0x81])  # then the module's id, in eight bytes
_OF_AN_AOF = re.compile(rb"\xfa[\x08\x0c]aof-(base|preamble)\xc0\x01")
_MOST_TRIED, _CHUNK_BYTES = 10_000, 1 << 20
# The kinds of item in a note.
_LAST, _SIGNED, _UNSIGNED, _FLOAT, _DOUBLE, _STRING = range(6)


def starts_an_aof(path: Path) -> bool:
    """A base has the later writes in other files, and a preamble has them after it."""
    with path.open("rb") as file:
        if not (found := _OF_AN_AOF.search(file.read(1000))):
            return False
        file.seek(-_END_BYTES, 2)
        end = file.read()
    return found[1] == b"base" or end[0] != _END or end.endswith(b"\r\n")


class _Cursor:
    def __init__(self, data: mmap.mmap, at: int) -> None:
        self._data, self.at = data, at

    def _number(self, size: int) -> int:
        if self.at + size > len(self._data):
            raise ValueError("cut short")
        self.at += size
        return int.from_bytes(self._data[self.at - size : self.at])

    def _length(self) -> int:
        first = self._number(1)
        if first < 0x80:
            return first if first < 0x40 else (first & 0x3F) << 8 | self._number(1)
        if first > 0x81:
            raise ValueError("not a length")
        return self._number(4 if first == 0x80 else 8)

    def _skip_string(self) -> None:
        first = self._number(1)
        if first == 0xC3:  # compressed, with both its lengths
            size, _ = self._length(), self._length()
        elif first >= 0xC0:  # an integer
            size = 1 << (first & 3)
        else:
            self.at -= 1
            size = self._length()
        self.at += size

    def skip_field(self) -> bool:
        if self._data[self.at] != _FIELD:
            return False
        self.at += 1
        self._skip_string()
        self._skip_string()
        return True

    def skip_note(self) -> bool:
        if self._data[self.at : self.at + 2] != _NOTE_START:
            return False
        self.at += len(_NOTE_START) + 8
        while (kind := self._length()) != _LAST:
            if kind in (_SIGNED, _UNSIGNED):
                self._length()
            elif kind in (_FLOAT, _DOUBLE):
                self.at += 4 if kind == _FLOAT else 8
            elif kind == _STRING:
                self._skip_string()
            else:
                raise ValueError("not a note")
        return True


def _start_of_last_notes(data: mmap.mmap) -> int:
    """Found from the end, so that the keys need not be parsed."""
    start = tried = len(data) - _END_BYTES
    for _ in range(_MOST_TRIED):
        if (tried := data.rfind(_NOTE_START, 0, tried)) < 0:
            break
        cursor = _Cursor(data, tried)
        with contextlib.suppress(ValueError):
            if cursor.skip_note() and cursor.at == start:
                start = tried
    return start


def copy_without_module_notes(path: Path, copy: Path) -> None:
    """A module's notes stand before or after all the keys. The copy has no checksum.

    Raises ValueError or IndexError if the file is not laid out so.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data, _HEADER_BYTES)
        while cursor.skip_field():
            pass
        header = data[: cursor.at]
        while cursor.skip_note():
            pass
        end = _start_of_last_notes(data)
        with copy.open("xb") as out:
            out.write(header)
            for at in range(cursor.at, end, _CHUNK_BYTES):
                out.write(data[at : min(at + _CHUNK_BYTES, end)])
            out.write(data[-_END_BYTES:][:1] + bytes(8))
