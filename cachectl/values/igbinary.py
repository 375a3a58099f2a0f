"""Parses igbinary 2, PHP's binary form of serialize(). Python has no maintained reader of it."""

import struct
from typing import Any

from cachectl.values.parsing import Instance, Parser, as_key
from cachectl.values.php_serialize import ENUM
from cachectl.values.plain import text_or_bytes

SIGNATURE = b"\0\0\0\x02"
_CONSTANTS = {0x00: None, 0x04: False, 0x05: True, 0x0D: ""}
_DOUBLE, _BY_REFERENCE, _ENUM_CASE = 0x0C, 0x25, 0x27
# These have three tags each, for a number of 1, 2 or 4 bytes after the tag.
_FIRST_TAGS = {
    0x01: "reference",
    0x0E: "earlier string",
    0x11: "string",
    0x14: "array",
    0x17: "object",
    0x1A: "object of an earlier class",
    0x1D: "content",
    0x22: "reference",
}
_TAGS = {first + n: (kind, 1 << n) for first, kind in _FIRST_TAGS.items() for n in range(3)}
_TAGS |= {tag: ("positive", size) for tag, size in ((0x06, 1), (0x08, 2), (0x0A, 4), (0x20, 8))}
_TAGS |= {tag: ("negative", size) for tag, size in ((0x07, 1), (0x09, 2), (0x0B, 4), (0x21, 8))}
_WITH_A_PLACE = ("reference", "array", "object", "object of an earlier class")


def parse(raw: bytes) -> Any:
    return _Parser(raw).whole()


class _Parser(Parser):
    signature = SIGNATURE

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        # Later parts refer to earlier ones by their places in these.
        self._strings: list[str | bytes] = []
        self._shared: list[Any] = []

    def _kind_and_number(self, tag: int) -> tuple[str, int]:
        kind, size = _TAGS[tag]
        return kind, self._cursor.number(size, "big")

    def _string(self, size: int) -> str | bytes:
        self._strings.append(text_or_bytes(self._cursor.take(size)))
        return self._strings[-1]

    def _pairs(self, count: int, into: dict[Any, Any]) -> dict[Any, Any]:
        for _ in range(count):
            # A null in place of a key is a property that __sleep named and the object lacks.
            if (key := self.value()) is not None:
                into[as_key(key)] = self.value()
        return into

    def value(self) -> Any:
        with self._budget:
            tag = self._cursor.byte()
            if tag in _CONSTANTS:
                return _CONSTANTS[tag]
            if tag == _DOUBLE:
                return struct.unpack(">d", self._cursor.take(8))[0]
            if tag == _BY_REFERENCE:
                # Only now does a scalar take a place. The others have one, or name one.
                inner_kind, _ = _TAGS.get(self._cursor.peek(), ("scalar", 0))
                value = self.value()
                if inner_kind not in _WITH_A_PLACE:
                    self._shared.append(value)
                return value
            return self._sized(*self._kind_and_number(tag))

    def _sized(self, kind: str, number: int) -> Any:
        match kind:
            case "positive":
                return number
            case "negative":
                return -number
            case "string":
                return self._string(number)
            case "earlier string":
                return self._strings[number]
            case "reference":
                return self._shared[number]
            case "array":
                self._shared.append({})
                return self._pairs(number, self._shared[-1])
            case "object":
                return self._object(self._string(number))
            case "object of an earlier class":
                return self._object(self._strings[number])
        raise ValueError("out of place")

    def _object(self, name: str | bytes) -> Any:
        tag = self._cursor.byte()
        if tag == _ENUM_CASE:
            self._shared.append(ENUM)
            self.value()
            return ENUM
        instance = Instance(name if isinstance(name, str) else name[:100].decode("latin-1"))
        self._shared.append(instance)
        match self._kind_and_number(tag):
            case "array", count:
                self._pairs(count, instance.fields)
            case "content", size:
                instance.content = self._cursor.take(size)
            case _:
                raise ValueError("out of place")
        return instance
