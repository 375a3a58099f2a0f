"""What the parsers share: their limits, a cursor, and the step from objects to plain data."""

import datetime
import functools
import struct
import time
import zoneinfo
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from cachectl.values.plain import Members, Opaque, Record

MOST_BYTES = 8 << 20  # of a value, and of what it decompresses to
MOST_ITEMS = 250_000
MOST_DEPTH = 100
_BYTES_AN_ITEM = 64
_LONGEST_KEY = 1000
_MOST_BITS = 4096  # the time to write a number in digits grows with the square of this
_MOST_CPU_S = 2  # many objects can share one large part, which each then looks through
# What damaged input makes a parser raise. The text can quote the input, so it is never shown.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, struct.error)


class OverLimit(Exception):
    """Its text follows "it"."""


@dataclass(frozen=True)
class Layer:
    """One wrapping taken off a value. What is `inside` may have more."""

    name: str
    inside: Any = field(repr=False)
    expires_at_s: float | None = None
    version: str | None = None


@dataclass(eq=False)
class Instance:
    """An object as its language wrote it. The name of its class stays a name."""

    name: str
    fields: dict[Any, Any] = field(default_factory=dict)
    content: Any = None  # what the class chose to write in place of fields


class Budget:
    """Use `with` for each item, around those that it holds."""

    def __init__(self) -> None:
        self._items = self._depth = 0

    def spend(self, items: int = 1) -> None:
        self._items += items
        if self._items > MOST_ITEMS:
            raise OverLimit(f"holds over {MOST_ITEMS:,} items")

    def __enter__(self) -> None:
        self.spend()
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise OverLimit(f"is nested over {MOST_DEPTH} deep")

    def __exit__(self, *_: object) -> None:
        self._depth -= 1


class Cursor:
    def __init__(self, raw: bytes, start: int = 0) -> None:
        self._raw, self._at = raw, start

    def byte(self) -> int:
        self._at += 1
        return self._raw[self._at - 1]

    def peek(self) -> int:
        return self._raw[self._at]

    def take(self, count: int) -> bytes:
        if not 0 <= count <= len(self._raw) - self._at:
            raise ValueError("cut short")
        self._at += count
        return self._raw[self._at - count : self._at]

    def number(self, size: int, order: Literal["big", "little"]) -> int:
        return int.from_bytes(self.take(size), order)

    def until(self, end: bytes) -> bytes:
        """It passes `end` too."""
        return self.take(self._raw.index(end, self._at) + 1 - self._at)[:-1]

    def expect(self, text: bytes) -> None:
        if self.take(len(text)) != text:
            raise ValueError("out of place")

    def expect_end(self) -> None:
        if self._at != len(self._raw):
            raise ValueError("more follows")


class Parser(ABC):
    """Of a format whose values hold one another, after its `signature`."""

    signature = b""

    def __init__(self, raw: bytes) -> None:
        self._cursor, self._budget = Cursor(raw), Budget()

    @abstractmethod
    def value(self) -> Any: ...

    def whole(self) -> Any:
        self._cursor.expect(self.signature)
        value = self.value()
        self._cursor.expect_end()
        return value


def as_key(key: Any) -> str | int:
    """Keys of other types are all one, since hashing a nested key can take very long."""
    if isinstance(key, bytes) and len(key) <= _LONGEST_KEY:
        return key.decode(errors="surrogateescape")
    return key if isinstance(key, str) or (type(key) is int and abs(key) < 1 << 64) else "(key)"


def to_plain(root: Any, meaning_of: Callable[[Any], Any]) -> Any:
    """`meaning_of` turns an instance or a dict into what it stands for, one step at a time.

    A shared part counts each time that it is met, so no later walk can take longer than this.
    """
    budget, path = Budget(), set[int]()
    give_up_at = time.thread_time() + _MOST_CPU_S

    def meaning(node: Any) -> Any:
        if time.thread_time() > give_up_at:
            raise OverLimit(f"takes over {_MOST_CPU_S}s to read")
        try:
            return meaning_of(node)
        except DAMAGE:
            return Opaque("an object of an unexpected shape")

    def walk(node: Any) -> Any:
        if not isinstance(node, Instance | dict | list | tuple):
            budget.spend(1 + _size(node) // _BYTES_AN_ITEM)
            is_huge = isinstance(node, int) and node.bit_length() > _MOST_BITS
            return Opaque("a very long number") if is_huge else node
        if id(node) in path:
            return Opaque("a part that holds itself")
        path.add(id(node))
        with budget:
            found = meaning(node) if isinstance(node, Instance | dict) else node
            if isinstance(found, dict):
                budget.spend(sum(map(_size, found)) // _BYTES_AN_ITEM)
                kind = Record if isinstance(found, Record) else dict
                found = kind({str(key): walk(each) for key, each in found.items()})
            elif isinstance(found, Members):
                found = Members(map(walk, found))
            elif isinstance(found, list | tuple):
                found = list(map(walk, found))
            else:
                found = walk(found)
        path.remove(id(node))
        return found

    return walk(root)


def _size(node: Any) -> int:
    return len(node) if isinstance(node, str | bytes) else 0


@functools.cache
def _zone_names() -> set[str]:
    return zoneinfo.available_timezones()


def zone(name: str) -> datetime.tzinfo:
    """Only from the list, since ZoneInfo looks for any other name among Python's packages."""
    if name == "UTC":
        return datetime.UTC
    if name not in _zone_names():
        raise ValueError("no such zone")
    return zoneinfo.ZoneInfo(name)
