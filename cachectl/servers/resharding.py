"""Which nodes a walk of the keyspace must visit, so that no key escapes it by moving."""

import re
from collections.abc import Iterator
from contextlib import closing

from cachectl.protocol.address import Endpoint
from cachectl.protocol.cluster import announced
from cachectl.protocol.faults import Refusal
from cachectl.servers.topology import Deployment, Node

_ADDRESS = re.compile(r"^(\w+) (\S*):(\d+)@", re.MULTILINE)
_MIGRATING_TO = re.compile(r"\[\d+->-(\w+)\]")


def nodes_to_walk(deployment: Deployment) -> Iterator[Node]:
    """Every primary, and then those that were given keys meanwhile, or may have been."""
    deployment.refresh()
    before = {node: _slots(node) for node in deployment.nodes}
    yield from before
    if deployment.mode != "cluster":
        return
    # In this order: a slot that has stopped moving by then has its new owner in the map.
    receivers = {target for node in before for target in _targets(node)}
    deployment.refresh()
    for node in list(deployment.nodes):
        if node.endpoint in receivers or _slots(node) - before.get(node, set()):
            yield node
    for endpoint in receivers - {node.endpoint for node in deployment.nodes}:
        with closing(deployment.member(endpoint)) as newcomer:  # it has no slot yet
            yield newcomer


def _slots(node: Node) -> set[int]:
    return {slot for owned in node.slots for slot in owned}


def _targets(node: Node) -> set[Endpoint]:
    """Of the slots that it is handing over. Only it knows, and a managed service may not say."""
    reply = node.link.attempt("CLUSTER", "NODES")
    text = "" if isinstance(reply, Refusal) else reply.decode()
    members = {
        id: announced(host, port, node.endpoint) for id, host, port in _ADDRESS.findall(text)
    }
    return {members[id] for id in _MIGRATING_TO.findall(text) if id in members}
