"""The stored form of a cached value. docs/entry-format.md is its specification."""

import math
import struct
from enum import StrEnum
from typing import NamedTuple

MAGIC = b"\xffCC"  # which no UTF-8 text starts with
PREFIX = MAGIC + b"\x01"  # and the format version
_HEADER = struct.Struct(">4sccII8sQ")
HEADER_BYTES = _HEADER.size

# What the entry holds.
VALUE, NOT_FOUND, EMPTY = b"V", b"N", b"-"
# The state of its load lock, at this offset.
FREE, LOADING, AWAITED, FAILED = b"-", b"L", b"W", b"E"
LOCK_OFFSET = len(PREFIX) + 1
LONGEST_LOCK_S = 60  # so that rejitter need look for a lock only in keys with less time left


class Step(StrEnum):
    """What a call of the entry script does."""

    ACQUIRE, WAIT, REFRESH, RENEW = "acquire", "wait", "refresh", "renew"
    COMMIT, OVERWRITE, RELEASE, DISCARD = "commit", "overwrite", "release", "discard"


class Entry(NamedTuple):
    """A tuple, because every read builds one and a frozen dataclass is slow to build."""

    kind: bytes
    lock: bytes
    load_s: float
    token: bytes
    payload: bytes
    fresh_s: float  # negative once expired; worked out from PTTL, never stored


def pack(kind: bytes, load_s: float, grace_s: float, token: bytes, payload: bytes) -> bytes:
    """An entry with no lock. The last `grace_s` of the key's TTL do not count as fresh."""
    load_us = min(round(load_s * 1e6), 2**32 - 1)
    return _HEADER.pack(PREFIX, kind, FREE, load_us, round(grace_s * 1000), token, 0) + payload


def parse(raw: bytes, pttl_ms: int) -> Entry | None:
    """None for anything that is not an entry of this format version."""
    if len(raw) < HEADER_BYTES:
        return None
    prefix, kind, lock, load_us, grace_ms, token, _ = _HEADER.unpack_from(raw)
    if prefix != PREFIX or kind not in b"VN-" or lock not in b"-LWE":
        return None
    if kind == EMPTY:
        fresh_s = -math.inf
    else:
        fresh_s = math.inf if pttl_ms == -1 else (pttl_ms - grace_ms) / 1000
    return Entry(kind, lock, load_us / 1e6, token, raw[HEADER_BYTES:], fresh_s)
