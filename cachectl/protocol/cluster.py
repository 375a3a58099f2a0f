"""Which node of a cluster holds a key."""

from binascii import crc_hqx
from collections.abc import Iterator
from typing import Any

from cachectl.protocol.address import Endpoint

SLOTS = 16_384


def slot_of(key: bytes) -> int:
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return crc_hqx(tag if tag and closed else key, 0) % SLOTS


def slots_of(keys: list[bytes]) -> list[int]:
    if b"{" in b"".join(keys):
        return list(map(slot_of, keys))
    return [crc_hqx(key, 0) % SLOTS for key in keys]


def announced(host: str, port: int | str, by: Endpoint) -> Endpoint:
    """A node that announces no address is reached the way the one that named it was."""
    return Endpoint(
        host if host not in ("", "?") else by.host if by.port else "127.0.0.1", int(port)
    )


def shards(reply: list[Any], by: Endpoint) -> Iterator[tuple[range, list[Endpoint]]]:
    """From CLUSTER SLOTS: each range, with its primary and then its replicas."""
    for first, last, *members in sorted(reply, key=lambda row: row[0]):
        yield range(first, last + 1), [announced((m[0] or b"").decode(), m[1], by) for m in members]
