"""Which cluster slot holds a key."""

from binascii import crc_hqx

SLOTS = 16_384


def slot_of(key: bytes) -> int:
    tag, closed, _ = key.partition(b"{")[2].partition(b"}")
    return crc_hqx(tag if tag and closed else key, 0) % SLOTS
