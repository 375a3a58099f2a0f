"""A server's list of its clients."""

from cachectl.protocol.faults import Refusal
from cachectl.servers.info import pairs
from cachectl.servers.topology import Node

_MOST_LISTED = 5000  # CLIENT LIST is one call, however many there are


def client_list(node: Node) -> list[dict[str, str]] | str:
    """The fields of each, or why they cannot be had."""
    if (node.info.number("connected_clients") or 0) > _MOST_LISTED:
        return f"listing over {_MOST_LISTED:,} clients would block the server"
    reply = node.link.attempt("CLIENT", "LIST")
    if isinstance(reply, Refusal):
        return reply.reason("CLIENT LIST")
    return [pairs(line, " ") for line in reply.decode(errors="replace").splitlines()]
