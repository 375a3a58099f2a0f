"""Parses Ruby's Marshal 4.8.

The rubymarshal package cannot read a Rails model, which has hashes with defaults and cycles.
"""

from typing import Any

from cachectl.values.parsing import Instance, Parser, as_key
from cachectl.values.plain import Opaque, text_or_bytes

SIGNATURE = b"\x04\x08"
_CONSTANTS = {"0": None, "T": True, "F": False}
# Python imports a codec by its name, so the name is never taken from a value.
_CODECS = {"ISO-8859-1": "latin-1", "Windows-1252": "cp1252"}


def parse(raw: bytes) -> Any:
    return _Parser(raw).whole()


class _Parser(Parser):
    signature = SIGNATURE

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        # Later parts refer to earlier ones by their places in these.
        self._symbols: list[str] = []
        self._objects: list[Any] = []

    def _integer(self) -> int:
        first = self._cursor.byte()
        if first <= 4:
            return self._cursor.number(first, "little")
        if first >= 252:
            return self._cursor.number(256 - first, "little") - (1 << 8 * (256 - first))
        return first - 5 if first < 128 else first - 251

    def _count(self) -> int:
        if (count := self._integer()) < 0:
            raise ValueError("a negative count")
        return count

    def _bytes(self) -> bytes:
        return self._cursor.take(self._count())

    def _kept(self, value: Any) -> Any:
        self._objects.append(value)
        return value

    def _name(self) -> str:
        if not isinstance(name := self.value(), str):
            raise ValueError("not a symbol")
        return name

    def _pairs(self, into: dict[Any, Any]) -> dict[Any, Any]:
        for _ in range(self._count()):
            key = as_key(self.value())
            into[key] = self.value()
        return into

    def value(self, *, has_variables: bool = False) -> Any:
        """Instance variables follow some values: a string's hold its encoding."""
        with self._budget:
            tag = chr(self._cursor.byte())
            if tag == "I":
                return self.value(has_variables=True)
            if tag in "Ce":  # a subclass or a module, before the value itself
                self._name()
                return self.value(has_variables=has_variables)
            if tag == '"':
                return self._string(has_variables)
            if tag == "u":  # it takes its place after its variables take theirs
                instance = Instance(self._name(), content=self._bytes())
                if has_variables:
                    self._pairs(instance.fields)
                return self._kept(instance)
            value = self._bare(tag)
            if has_variables:
                self._pairs({})
            return value

    def _string(self, has_variables: bool) -> Any:
        raw, place = self._bytes(), len(self._objects)
        self._kept(text_or_bytes(raw))
        if has_variables and (encoding := self._pairs({}).get("encoding")):
            codec = _CODECS.get(encoding) if isinstance(encoding, str) else None
            text = raw.decode(codec, "replace") if codec else Opaque("text in a rare encoding")
            self._objects[place] = text
        return self._objects[place]

    def _bare(self, tag: str) -> Any:
        match tag:
            case ";":
                return self._symbols[self._count()]
            case ":":
                self._symbols.append(self._bytes().decode(errors="surrogateescape"))
                return self._symbols[-1]
            case "@":
                return self._objects[self._count()]
            case "i":
                return self._integer()
            case "l":
                sign = -1 if self._cursor.take(1) == b"-" else 1
                return self._kept(sign * self._cursor.number(2 * self._count(), "little"))
            case "f":
                return self._kept(float(self._bytes().partition(b"\0")[0]))
            case "[":
                items = self._kept([])
                for _ in range(self._count()):
                    items.append(self.value())
                return items
            case "{" | "}":
                pairs = self._pairs(self._kept({}))
                if tag == "}":
                    self.value()  # its default
                return pairs
            case "o" | "S":
                instance = self._kept(Instance(self._name()))
                self._pairs(instance.fields)
                return instance
            case "U" | "d":
                instance = self._kept(Instance(self._name()))
                instance.content = self.value()
                return instance
            case "/":
                self._bytes()
                self._cursor.byte()
                return self._kept(Opaque("a Ruby pattern"))
            case "c" | "m" | "M":
                self._bytes()
                return self._kept(Opaque("a Ruby class"))
        return _CONSTANTS[tag]
