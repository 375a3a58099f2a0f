"""The stored form of a cached value. docs/entry-format.md is its specification."""

import math
import struct
import zlib
from collections.abc import Mapping
from enum import StrEnum
from types import MappingProxyType
from typing import NamedTuple

from cachectl.protocol.names import TAG_PREFIX

MAGIC = b"\xffCC"  # which no UTF-8 text starts with
_V1, _V2, _COMPRESSED = MAGIC + b"\x01", MAGIC + b"\x02", MAGIC + b"\x03"
_MOST_TO_COMPRESS = 64 << 20  # which bounds what a reader unpacks
SIGNED, SIGNATURE_BYTES = b"\xffCS\x01", 32  # how a payload of PickleCodec starts
_V1_HEADER = struct.Struct(">4sccII8s8x")
_V2_HEADER = struct.Struct(_V1_HEADER.format + "12sII")
HEADER_BYTES = _V1_HEADER.size  # all that version 1 has, or an entry with no content
# The two parts of a stamp, where they are not known.
ANY_SHAPE, ANY_AUTHOR = bytes(4), bytes(8)

# What the entry holds.
VALUE, NOT_FOUND, EMPTY = b"V", b"N", b"-"
# The state of its load lock, at this offset.
FREE, LOADING, AWAITED, FAILED, MARKED = b"-", b"L", b"W", b"E", b"M"
_KINDS, _LOCKS = {VALUE, NOT_FOUND, EMPTY}, {FREE, LOADING, AWAITED, FAILED, MARKED}
LOCK_OFFSET = len(_V1) + 1
LONGEST_LOCK_S = 60  # so that rejitter need look for a lock only in keys with less time left
OUTDATED = -math.inf  # as the time that an entry stays fresh
_NO_TAGS: Mapping[str, bytes] = MappingProxyType({})
_TAG_BYTES = 24


class Step(StrEnum):
    """What a call of the entry script does."""

    ACQUIRE, WAIT, REFRESH, RENEW = "acquire", "wait", "refresh", "renew"
    COMMIT, OVERWRITE, RELEASE, DISCARD = "commit", "overwrite", "release", "discard"
    MARK, EVICT, WRITE, PEEK, TAG = "mark", "evict", "write", "peek", "tag"


class Entry(NamedTuple):
    """A tuple, because every read builds one and a frozen dataclass is slow to build."""

    kind: bytes
    lock: bytes
    load_s: float
    token: bytes
    payload: bytes
    fresh_s: float  # negative once expired; worked out from PTTL, never stored
    stamp: bytes = ANY_SHAPE + ANY_AUTHOR
    repairs: bytes = b""
    tags: Mapping[str, bytes] = _NO_TAGS  # the version of each, by its record's key


def pack(entry: Entry, grace_s: float, compress_over: int = 0) -> bytes:
    """With no lock. The last `grace_s` of the key's TTL do not count as fresh."""
    load_us, grace_ms = min(round(entry.load_s * 1e6), 2**32 - 1), round(grace_s * 1000)
    version, content = _V2, entry.repairs + entry.payload
    if 0 < compress_over < len(content) <= _MOST_TO_COMPRESS:
        compressed = zlib.compress(content, 1)
        if len(compressed) < len(content):
            version, content = _COMPRESSED, compressed
    header = (version, entry.kind, FREE, load_us, grace_ms, entry.token, entry.stamp)
    tags = b"".join(bytes.fromhex(key[len(TAG_PREFIX) :]) + v for key, v in entry.tags.items())
    return b"".join([_V2_HEADER.pack(*header, len(tags), len(entry.repairs)), tags, content])


def parse(raw: bytes, pttl_ms: int) -> Entry | None:
    """None for anything that is not an entry of a known version."""
    version, tags = raw[:4], _NO_TAGS
    if version == _V2 and len(raw) >= _V2_HEADER.size and raw[4:5] != EMPTY:
        _, kind, lock, load_us, grace_ms, token, stamp, tagged, size = _V2_HEADER.unpack_from(raw)
        start = _V2_HEADER.size + tagged + size
        if start > len(raw):
            return None
        repairs = raw[start - size : start]
        if tagged:
            places = range(_V2_HEADER.size, start - size, _TAG_BYTES)
            tags = {TAG_PREFIX + raw[at : at + 16].hex(): raw[at + 16 : at + 24] for at in places}
    elif len(raw) >= HEADER_BYTES and (version == _V1 or raw.startswith(_V2 + EMPTY)):
        _, kind, lock, load_us, grace_ms, token = _V1_HEADER.unpack_from(raw)
        start, stamp, repairs = HEADER_BYTES, ANY_SHAPE + ANY_AUTHOR, b""
    elif version == _COMPRESSED and (whole := _decompressed(raw)):
        return parse(whole, pttl_ms)
    else:
        return None
    if kind not in _KINDS or lock not in _LOCKS:
        return None
    if kind == EMPTY:
        fresh_s = OUTDATED
    else:
        fresh_s = math.inf if pttl_ms == -1 else (pttl_ms - grace_ms) / 1000
    fields = (kind, lock, load_us / 1e6, token, raw[start:], fresh_s, stamp, repairs, tags)
    return tuple.__new__(Entry, fields)  # a third of the time that Entry() takes


def _decompressed(raw: bytes) -> bytes | None:
    """The same entry at version 2."""
    try:
        *_, tagged, _ = _V2_HEADER.unpack_from(raw)
        start, stream = _V2_HEADER.size + tagged, zlib.decompressobj()
        content = stream.decompress(raw[start:], _MOST_TO_COMPRESS + 1)
    except (struct.error, zlib.error):
        return None
    return b"".join([_V2, raw[len(_V2) : start], content]) if stream.eof else None


def parse_header(header: bytes, pttl_ms: int) -> Entry | None:
    """From the first `HEADER_BYTES` of an entry, which all versions lay out alike."""
    return parse(_V1 + header[len(_V1) :], pttl_ms)
