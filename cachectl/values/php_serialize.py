"""Parses what PHP's serialize() writes.

The phpserialize package has had no release since 2012, and lacks references and enums.
"""

from typing import Any

from cachectl.values.parsing import Instance, Parser, as_key
from cachectl.values.plain import Opaque, text_or_bytes

ENUM = Opaque("a case of a PHP enum")


def parse(raw: bytes) -> Any:
    return _Parser(raw).whole()


class _Parser(Parser):
    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self._values: dict[int, Any] = {}  # by the numbers that references use, from 1
        self._numbering = True

    def _kept(self, value: Any) -> Any:
        if self._numbering:
            self._values[len(self._values) + 1] = value
        return value

    def _enclosed(self, opening: bytes, closing: bytes) -> bytes:
        size = int(self._cursor.until(b":"))
        self._cursor.expect(opening)
        raw = self._cursor.take(size)
        self._cursor.expect(closing)
        return raw

    def _pairs(self, into: dict[Any, Any]) -> dict[Any, Any]:
        count = int(self._cursor.until(b":"))
        self._cursor.expect(b"{")
        for _ in range(count):
            key = as_key(self._scalar(self._cursor.take(2)))
            into[key] = self.value()
        self._cursor.expect(b"}")
        return into

    def _class_name(self) -> str:
        return self._enclosed(b'"', b'":').decode("latin-1")

    def value(self) -> Any:
        with self._budget:
            match tag := self._cursor.take(2):
                case b"a:":
                    return self._pairs(self._kept({}))
                case b"O:":
                    instance = self._kept(Instance(self._class_name()))
                    self._pairs(instance.fields)
                    return instance
                case b"C:":
                    name, content = self._class_name(), self._enclosed(b"{", b"}")
                    instance = self._kept(Instance(name, content=content))
                    # Its own parts may have taken numbers, so no later one can be trusted.
                    self._numbering = False
                    return instance
                case b"R:":
                    return self._referred()
                case b"r:":
                    return self._kept(self._referred())
            return self._kept(self._scalar(tag))

    def _referred(self) -> Any:
        return self._values.get(int(self._cursor.until(b";")), Opaque("a PHP reference"))

    def _scalar(self, tag: bytes) -> Any:
        match tag:
            case b"s:":
                return text_or_bytes(self._enclosed(b'"', b'";'))
            case b"i:":
                return int(self._cursor.until(b";"))
            case b"d:":
                return float(self._cursor.until(b";"))
            case b"b:":
                return {b"0": False, b"1": True}[self._cursor.until(b";")]
            case b"E:":
                self._enclosed(b'"', b'";')
                return ENUM
            case b"N;":
                return None
        raise ValueError("no such type")
