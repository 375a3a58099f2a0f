"""The messages by which processes hear of evictions and of finished loads."""

from collections.abc import Sequence
from typing import Literal

import msgspec

Operation = Literal["evict", "loaded", "clear"]


class BusMessage(msgspec.Struct):
    v: Literal[1]
    op: Operation
    keys: Sequence[str] = ()
    origin: str = ""


def message(op: Operation, keys: Sequence[str] = (), origin: str = "") -> bytes:
    return msgspec.json.encode(BusMessage(1, op, keys, origin))


def parse(raw: bytes) -> BusMessage:
    try:
        return msgspec.json.decode(raw, type=BusMessage)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return BusMessage(1, "clear")  # it may be an eviction in a newer format
