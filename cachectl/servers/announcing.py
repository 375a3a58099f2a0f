"""Tells the library's processes of an eviction, so that they drop their copies."""

from typing import Any

from cachectl.protocol import bus
from cachectl.protocol.names import bus_channel
from cachectl.servers.link import Link


def announce_eviction(link: Link, db: int, keys: list[str]) -> Any:
    """The reply, which may be a `Refusal`."""
    return link.attempt("PUBLISH", bus_channel(db), bus.message("evict", keys))
