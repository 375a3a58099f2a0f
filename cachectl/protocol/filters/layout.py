"""A filter's keys, and the string under them. See docs/bloom-format.md."""

import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import msgspec

from cachectl.errors import UsageError
from cachectl.keynames.ids import KIND_NAMES
from cachectl.protocol.filters.hashing import Scheme, Shape
from cachectl.protocol.names import OWN

PREFIX = OWN + "bloom:"
MAGIC = b"\xffCB\x01"
COUNTING_MAGIC = b"\xffCB\x02"
END_MARK = b"\xff"
_HEADER = struct.Struct(">4sBBBx3Q16s2Qdq3Q16sQ")
HEADER_BYTES = _HEADER.size
# In bytes, of the header's fields that are read or changed in place.
OFFSETS = {"HASHES": 5, "SPOILED": 6, "GENERATION": 8, "BITS": 16, "LEASE": 24, "LENGTH": 48}
OFFSETS |= {
    "ROWS": 72,
    "ADDED": 80,
    "BUILT_AT": 88,
    "DECLARED_AT": 96,
    "CAPTURE": 104,
    "BATCHES": 120,
}
NO_CAPTURE = bytes(16)
OWNER_BYTES = 4
_LONGEST_NAME = 200

Unusable = Literal["missing", "damaged", "unknown-version"]


class Spoiled(IntEnum):
    """Why a filter's "absent" can no longer be believed."""

    NO = 0
    ROLLED_BACK = 1
    OUTDATED = 2

    @property
    def reason(self) -> str:
        if self == Spoiled.ROLLED_BACK:
            return "Redis went back to older data"
        return "it may have missed changes to its table"


@dataclass(frozen=True)
class FilterKeys:
    """The braces keep a filter's keys in one slot of a cluster."""

    name: str
    prefix: str = PREFIX

    def __post_init__(self) -> None:
        name = self.name
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            raise UsageError(f"a filter's name is 1 to {_LONGEST_NAME} printable characters")
        if name.startswith("-") or set(name) & set("{}="):
            raise UsageError(
                f"'{name}' cannot name a filter", "A name has no braces, no = and no leading dash."
            )
        if not self.prefix.startswith(OWN):
            raise UsageError("a filter's key prefix must start with cachectl:")

    @property
    def live(self) -> bytes:
        return f"{self.prefix}{{{self.name}}}".encode()

    @property
    def draft(self) -> bytes:
        """The next generation, while it is being built."""
        return self.live + b":next"

    @property
    def log(self) -> bytes:
        """The latest changes to its bits, while any process keeps a copy of them."""
        return self.live + b":log"

    @property
    def for_script(self) -> tuple[bytes, bytes, bytes]:
        return self.live, self.draft, self.log

    @property
    def confirmed(self) -> bytes:
        """A moment: the follower has added every row that was committed before it."""
        return self.live + b":confirmed"

    @property
    def resting(self) -> bytes:
        """A moment: the follower will not build it again before then."""
        return self.live + b":resting"


@dataclass(frozen=True)
class Origin:
    """Where a filter's values came from."""

    database: str = ""
    table: str = ""
    columns: tuple[str, ...] = ()
    where: str = ""
    query: str = ""
    signature: str = ""  # of `where` or `query`, by the Postgres that ran it
    file: str = ""

    def __str__(self) -> str:
        if not self.columns:
            return f"the file {self.file}" if self.file else "a list of values"
        if self.query:
            return f"the query {' '.join(self.query.split())}"
        condition = f" where {' '.join(self.where.split())}" if self.where else ""
        return f"{self.table} ({', '.join(self.columns)}){condition}"

    def same_columns(self, other: "Origin") -> bool:
        mine = (self.database, self.table, self.columns)
        return mine == (other.database, other.table, other.columns)

    def same_rows(self, other: "Origin") -> bool:
        """Any two files may be editions of one filter."""
        return self.same_columns(other) and (self.where, self.query) == (other.where, other.query)


@dataclass(frozen=True)
class Filter:
    """One generation's header and description. Times are Unix milliseconds by Redis's clock."""

    shape: Shape
    kinds: str
    capacity: int
    error_rate: float
    origin: Origin
    generation: int
    spoiled: Spoiled = Spoiled.NO
    lease_until_ms: int = 0
    rows: int = 0
    added: int = 0
    built_at_ms: int = 0
    declared_at_ms: int = 0
    capture: bytes = NO_CAPTURE  # which triggers covered the table when the build began
    batches: int = 0

    @property
    def entries(self) -> int:
        return self.rows + self.added

    @property
    def owner(self) -> bytes:
        """The part of `capture` that outlasts changes to the table."""
        return self.capture[:OWNER_BYTES]

    @property
    def magic(self) -> bytes:
        return COUNTING_MAGIC if self.shape.counting else MAGIC

    @property
    def end_offset(self) -> int:
        return HEADER_BYTES + self.shape.size_bytes

    def tail(self) -> bytes:
        return END_MARK + msgspec.json.encode(self.origin)

    def header(self) -> bytes:
        shape = self.shape
        return _HEADER.pack(
            *(self.magic, shape.scheme, shape.hashes, self.spoiled),
            *(self.generation, shape.bits, self.lease_until_ms, self.kinds.encode()),
            *(self.end_offset + len(self.tail()), self.capacity, self.error_rate),
            *(self.rows, self.added, self.built_at_ms, self.declared_at_ms),
            *(self.capture, self.batches),
        )


def parse(header: bytes, tail: bytes) -> Filter | Unusable:
    if not header:
        return "missing"
    known = header[:4] in (MAGIC, COUNTING_MAGIC)
    if header[:3] == MAGIC[:3] and not known:
        return "unknown-version"
    if len(header) != HEADER_BYTES or not known or tail[:1] != END_MARK:
        return "damaged"
    fields = _HEADER.unpack(header)
    magic, scheme, hashes, spoiled, generation, bits, lease, letters, _, capacity, rate, *rest = (
        fields
    )
    try:
        kinds = letters.rstrip(b"\0").decode()
        origin = msgspec.json.decode(tail[1:], type=Origin)
        shape = Shape(bits, hashes, Scheme(scheme), counting=magic == COUNTING_MAGIC)
        spoiled = Spoiled(spoiled)
    except (ValueError, msgspec.DecodeError):
        return "damaged"
    if not (0 < hashes <= bits and capacity and kinds and set(kinds) <= KIND_NAMES.keys()):
        return "damaged"
    if shape.scheme == Scheme.INTEGER and kinds != "i":
        return "damaged"
    rows, added, *rest = rest
    counts = max(rows, 0), max(added + min(rows, 0), 0)  # deletes are taken off the rows
    return Filter(shape, kinds, capacity, rate, origin, generation, spoiled, lease, *counts, *rest)
