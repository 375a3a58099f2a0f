"""Evicts keys as the client library does, and notices a Redis that has forgotten evictions."""

import itertools
import logging
from collections.abc import Collection
from functools import cached_property

from cachectl.follow.state import Installation
from cachectl.protocol import bus
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import BUS_GRANT, OWN, OWN_PREFIX, TAG_PREFIX, bus_channel
from cachectl.servers.link import Argument
from cachectl.servers.topology import Deployment, Node

log = logging.getLogger("cachectl.follow")

_KEYS_PER_CALL = 500
_TAGS = TAG_PREFIX.encode()


class Evictor:
    def __init__(self, deployment: Deployment, installation: str) -> None:
        self._deployment = deployment
        self._prefix = f"{OWN}follow:{installation}:".encode()
        self.batches = 0
        self._warned = False

    def evict(self, keys: Collection[bytes]) -> int:
        """How many existed. Announces only after deleting, or a listener could read them back."""
        names = [key for key in keys if not key.startswith(OWN_PREFIX) or key.startswith(_TAGS)]
        deleted = 0
        for start in range(0, len(names), _KEYS_PER_CALL):
            batch = names[start : start + _KEYS_PER_CALL]
            for node, commands in self._deletions(batch).items():
                replies = node.link.pipeline(commands)
                deleted += sum(node.link.expect("UNLINK", reply) for reply in replies)
            self._announce(batch)
        return deleted

    def _deletions(self, keys: list[bytes]) -> dict[Node, list[tuple[Argument, ...]]]:
        if self._deployment.mode != "cluster":
            return {self._deployment.nodes[0]: [("UNLINK", *keys)]}
        shares: dict[Node, list[tuple[Argument, ...]]] = {}
        for key in keys:
            shares.setdefault(self._deployment.node_for(key), []).append(("UNLINK", key))
        return shares

    def _announce(self, keys: list[bytes]) -> None:
        link = self._deployment.nodes[0].link
        message = bus.message("evict", [key.decode(errors="replace") for key in keys])
        reply = link.attempt("PUBLISH", bus_channel(self._deployment.address.db), message)
        if not (isinstance(reply, Refusal) and reply.code == "NOPERM"):
            link.expect("PUBLISH", reply)
        elif not self._warned:
            self._warned = True
            log.warning("Evictions are not announced: %s", BUS_GRANT)

    def ping(self) -> None:
        """A restart must be noticed even while no row changes."""
        for node in self._deployment.nodes:
            node.link.call("PING")

    @cached_property
    def servers(self) -> list[str]:
        """These differ after a restart or a failover."""
        return [_identity(node) for node in self._deployment.nodes]

    def count_batch(self) -> int:
        """Mark the evictions so far on each server. A full one may refuse, which costs a sweep."""
        self.batches += 1
        for node, key in self._marks.items():
            node.link.attempt("SET", key, self.batches)
        return self.batches

    def has_forgotten(self, found: Installation) -> bool:
        """Whether a server lacks evictions that it confirmed. Counts on from the highest mark."""
        forgot, self.batches = False, found.batches
        for node, key in self._marks.items():
            stored = node.link.call("GET", key) or b""
            mark = int(stored) if stored.isdigit() else 0
            # In the same process, a mark can only have been evicted.
            same = bool(node.info.text("run_id")) and _identity(node) in found.servers
            forgot |= mark < found.batches and not same
            self.batches = max(self.batches, mark)
        return forgot

    def remove_marks(self) -> None:
        for node, key in self._marks.items():
            node.link.call("UNLINK", key)

    @cached_property
    def _marks(self) -> dict[Node, bytes]:
        """A key on each shard."""
        marks: dict[Node, bytes] = {}
        for number in itertools.count():
            key = b"%b{%d}" % (self._prefix, number)
            marks.setdefault(self._deployment.node_for(key), key)
            if len(marks) == len(self._deployment.nodes):
                break
        return marks


def _identity(node: Node) -> str:
    return f"{node.info.text('run_id')}/{node.info.text('master_replid')}"
