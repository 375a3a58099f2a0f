"""Which nodes a walk of the keyspace must visit, so that no key escapes it by moving."""

from collections.abc import Iterator

from cachectl.servers.topology import Deployment, Node


def nodes_to_walk(deployment: Deployment) -> Iterator[Node]:
    """Every primary, and then those that were given keys meanwhile, or may have been."""
    deployment.refresh()
    before = {node: _slots(node) for node in deployment.nodes}
    yield from before
    if deployment.mode != "cluster":
        return
    # In this order: a slot that has stopped moving by then has its new owner in the map.
    receivers = deployment.join_receivers()
    deployment.refresh()
    for node in list(deployment.nodes):
        if node.endpoint in receivers or _slots(node) - before.get(node, set()):
            yield node


def _slots(node: Node) -> set[int]:
    return {slot for owned in node.slots for slot in owned}
