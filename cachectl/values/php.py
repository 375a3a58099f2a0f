"""What PHP's, Laravel's and Symfony's objects stand for, and the entries of Symfony's cache."""

import datetime
import struct
from typing import Any

from cachectl.values import igbinary, php_serialize
from cachectl.values.parsing import Instance, Layer, to_plain, zone
from cachectl.values.plain import RELATED, Opaque, Record

# How Symfony's items start: with tags; and without, by serialize() or by igbinary.
TAGGED_ITEM = rb"\x9d.{4}\0.{3}\x5f"
WRAPPED_ITEM = rb'a:1:\{s:10:"\x9d|O:1:"\xa9"|\0\0\0\x02(?:\x14\x01\x11\x0a\x9d|\x17\x01\xa9)'
_ITEM = "Symfony item"
# Symfony counts an expiry from one of these Unix times, to fit it in four bytes.
_EPOCH_OF_ARRAYS_S, _EPOCH_OF_OBJECTS_S = 1_527_506_807, 1_648_206_727
_NEVER = 2**31 - 1
_WRAPPER_CLASS = "\xa9"
_TAGGED_HEADER = struct.Struct(">x8sx3s")  # the expiry and the load's time; the tags' length
_NAMED_ZONE = 3


def serialized(raw: bytes) -> Layer:
    return _layer("PHP serialize", php_serialize.parse(raw))


def binary(raw: bytes) -> Layer:
    return _layer("igbinary", igbinary.parse(raw))


def tagged_item(raw: bytes) -> Layer:
    """Of RedisTagAwareAdapter."""
    times, tag_bytes = _TAGGED_HEADER.unpack_from(raw)
    expires_at_s = _expiry(times, _EPOCH_OF_ARRAYS_S) if any(times) else None
    return Layer(_ITEM, raw[_TAGGED_HEADER.size + int.from_bytes(tag_bytes) :], expires_at_s)


def _expiry(packed: bytes, epoch_s: int) -> float | None:
    (seconds,) = struct.unpack_from("<I", packed)
    return None if seconds >= _NEVER else epoch_s + seconds


def _layer(name: str, root: Any) -> Layer:
    """Symfony puts a value under a key that holds its expiry, in an array or (6.1) a class."""
    is_wrapper = isinstance(root, Instance) and root.name == _WRAPPER_CLASS
    pairs = root.fields if is_wrapper else root
    if isinstance(pairs, dict) and pairs:
        key, value = next(iter(pairs.items()))
        packed = str(key).encode(errors="surrogateescape")
        if is_wrapper:
            expires_at_s = _expiry(packed, _EPOCH_OF_OBJECTS_S)
            return Layer(f"{name} of a {_ITEM}", to_plain(value, _meaning), expires_at_s)
        if len(pairs) == 1 and len(packed) == 10 and packed[::9] == b"\x9d\x5f":
            expires_at_s = _expiry(packed[1:], _EPOCH_OF_ARRAYS_S)
            return Layer(f"{name} of a {_ITEM}", to_plain(value, _meaning), expires_at_s)
    return Layer(name, to_plain(root, _meaning))


def _meaning(node: Any) -> Any:
    if isinstance(node, dict):  # an array is PHP's list too
        return list(node.values()) if list(node) == list(range(len(node))) else node
    if node.content is not None:
        return Opaque("a PHP object that serializes itself")
    # The name of a property that is not public follows its scope, between two NULs.
    fields = {str(name).rpartition("\0")[2]: each for name, each in node.fields.items()}
    match fields:
        case {"date": str(text), "timezone_type": kind, "timezone": str(place)}:
            if kind == _NAMED_ZONE:
                return _in_zone(datetime.datetime.fromisoformat(text), place)
            return datetime.datetime.fromisoformat(text + place)
        case {"attributes": dict(columns), "original": _, "relations": dict(related)}:  # Eloquent
            return Record(dict.fromkeys(related, RELATED) | columns)
        case {"items": dict(items)} if node.name.endswith("Collection"):
            return list(items.values())
    return Record(fields)


def _in_zone(clock: datetime.datetime, place: str) -> datetime.datetime:
    moment = clock.replace(tzinfo=zone(place))
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise ValueError("the clocks went back, so this time came twice")
    return moment
