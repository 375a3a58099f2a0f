"""A server's log of slow commands."""

from dataclasses import dataclass, field

from cachectl.protocol.faults import Refusal
from cachectl.servers.link import CLIENT_NAME
from cachectl.servers.topology import Node


@dataclass(frozen=True)
class SlowEntry:
    id: int
    at_s: int
    took_s: float
    arguments: list[bytes] = field(repr=False)  # they hold values
    address: bytes
    client_name: bytes

    @property
    def command(self) -> str:
        return self.arguments[0].decode(errors="replace").upper()

    @property
    def is_ours(self) -> bool:
        return self.client_name == CLIENT_NAME.encode()


def read_slowlog(node: Node, count: int) -> list[SlowEntry] | str:
    """The newest first, or why they cannot be had."""
    reply = node.link.attempt("SLOWLOG", "GET", count)
    if isinstance(reply, Refusal):
        return reply.reason("SLOWLOG GET")
    entries = []
    for number, at_s, took_us, *rest in reply:
        # Redis Enterprise puts other fields around the arguments.
        arguments = next((each for each in rest if isinstance(each, list)), None)
        address, name, *_ = (*(each for each in rest if isinstance(each, bytes)), b"", b"")
        if arguments:
            entries.append(SlowEntry(number, at_s, took_us / 1e6, arguments, address, name))
    return entries
