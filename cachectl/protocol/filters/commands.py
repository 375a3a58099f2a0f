"""The commands that read and add to a filter, and their replies. It does no I/O itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachectl.protocol.filters.hashing import Shape, positions
from cachectl.protocol.filters.layout import (
    COUNTING_MAGIC,
    END_MARK,
    HEADER_BYTES,
    MAGIC,
    OFFSETS,
    Filter,
    Unusable,
    parse,
)
from cachectl.protocol.names import script

Argument = bytes | str | int

SCRIPT = script(
    __package__,
    "filter.lua",
    MAGIC=MAGIC,
    COUNTING_MAGIC=COUNTING_MAGIC,
    HEADER_BYTES=HEADER_BYTES,
    **OFFSETS,
)
BITS_PER_CALL = 1400  # about a millisecond of the server's time
FIRST_BIT = HEADER_BYTES * 8
_FIELDS = {"SPOILED": "u8"} | dict.fromkeys(("GENERATION", "LEASE", "ADDED", "DECLARED_AT"), "i64")
_GET_FIELDS = [
    "GET",
    "u32",
    0,
    *(w for n, width in _FIELDS.items() for w in ("GET", width, OFFSETS[n] * 8)),
]


@dataclass(frozen=True)
class Generations:
    """What is under a filter's two keys."""

    now_ms: int
    live: Filter | Unusable
    draft: Filter | Unusable

    @classmethod
    def parse(cls, reply: Sequence[Any]) -> "Generations":
        return cls(reply[0], parse(reply[1], reply[2]), parse(reply[3], reply[4]))

    @property
    def usable(self) -> list[Filter]:
        return [each for each in (self.live, self.draft) if isinstance(each, Filter)]


@dataclass(frozen=True, slots=True)
class Lookup:
    """The bits, and the header's changing fields as they were at the same instant."""

    found: list[bool]
    spoiled: int
    lease_until_ms: int
    added: int
    declared_at_ms: int


def token(generation: Filter | Unusable) -> bytes:
    return generation.generation.to_bytes(8) if isinstance(generation, Filter) else b""


def chunks(count: int, generations: Sequence[Filter]) -> list[slice]:
    """Shares of `count` values, each small enough for one call."""
    size = BITS_PER_CALL // max(sum(each.shape.hashes for each in generations), 1)
    return [slice(start, start + size) for start in range(0, count, size)]


def offsets_of(shape: Shape, spelled: Sequence[bytes]) -> list[int]:
    """Where each value's bits or counters are in the string, as BITFIELD counts."""
    width = shape.width
    return [FIRST_BIT + width * each for value in spelled for each in positions(shape, value)]


def lookup_command(key: bytes, live: Filter, spelled: Sequence[bytes]) -> tuple[Argument, ...]:
    command: list[Any] = [b"BITFIELD_RO", key, *_GET_FIELDS, "GET", "u8", live.end_offset * 8]
    field = f"u{live.shape.width}"
    for offset in offsets_of(live.shape, spelled):
        command += "GET", field, offset
    return tuple(command)


def parse_lookup(live: Filter, reply: Sequence[int]) -> Lookup | None:
    """None if the key no longer holds all of `live`. An evicted key reads as zeros."""
    magic, spoiled, generation, lease_until_ms, added, declared_at_ms, end_mark, *bits = reply
    if (magic, end_mark) != (
        int.from_bytes(live.magic),
        END_MARK[0],
    ) or generation != live.generation:
        return None
    hashes = live.shape.hashes
    found = [all(bits[start : start + hashes]) for start in range(0, len(bits), hashes)]
    return Lookup(found, spoiled, lease_until_ms, added, declared_at_ms)


def add_arguments(seen: Generations, offsets: Mapping[int, Sequence[int]]) -> list[Argument]:
    """For the script's `add`. `offsets` has those of the values, by generation."""
    live, draft = (
        offsets.get(each.generation, ()) if isinstance(each, Filter) else ()
        for each in (seen.live, seen.draft)
    )
    return [token(seen.live), token(seen.draft), len(live), len(draft), *live, *draft]


def milliseconds(time: list[bytes]) -> int:
    """From the reply to TIME. Envoy's microseconds are since 1970, and not since the second."""
    seconds, microseconds = map(int, time)
    return seconds * 1000 + microseconds % 1_000_000 // 1000
