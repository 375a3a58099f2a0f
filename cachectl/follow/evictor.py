"""Evicts keys as the client library does, and notices a Redis that has forgotten evictions."""

import logging
from collections.abc import Collection
from itertools import compress, count
from typing import AnyStr, Literal

from cachectl.errors import CannotFinish
from cachectl.follow.state import Installation
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import BUS_GRANT, OWN, TAG_PREFIX
from cachectl.servers.announcing import announce_eviction
from cachectl.servers.link import Argument
from cachectl.servers.topology import Deployment, Node

log = logging.getLogger("cachectl.follow")

_KEYS_PER_CALL = 500


class Evictor:
    def __init__(self, deployment: Deployment, installation: str) -> None:
        self._deployment = deployment
        self._installation = installation
        self._marks = self._mark_keys()
        self.batches = 0
        self._warned = False
        self._one_key_a_call = deployment.mode == "cluster"
        self._marked: dict[Node, int] = {}  # the last mark that each took

    def evict(self, keys: Collection[str]) -> int:
        """How many existed. Announces only after deleting, or a listener could read them back."""
        names = list(keys)
        return self._evict(names, names)

    def evict_found(self, keys: list[bytes]) -> int:
        return self._evict(keys, [key.decode(errors="replace") for key in keys])

    def _evict(self, names: list[AnyStr], texts: list[str]) -> int:
        if OWN in "".join(texts):  # a row's value can spell one of our own keys
            kept = [not text.startswith(OWN) or text.startswith(TAG_PREFIX) for text in texts]
            names, texts = list(compress(names, kept)), list(compress(texts, kept))
        deleted = 0
        for start in range(0, len(names), _KEYS_PER_CALL):
            batch = names[start : start + _KEYS_PER_CALL]
            deleted += self._delete(batch)
            self._announce(texts[start : start + _KEYS_PER_CALL])
        return deleted

    def _delete(self, keys: list[AnyStr]) -> int:
        if not self._one_key_a_call:
            link = self._deployment.nodes[0].link
            reply = link.attempt("UNLINK", *keys)
            if not (isinstance(reply, Refusal) and "CROSSSLOT" in str(reply)):
                return int(link.expect("UNLINK", reply))
            self._one_key_a_call = True  # shards behind one address, as in Active-Active
        return sum(
            node.link.expect("UNLINK", reply)
            for node, commands in self._by_node(keys).items()
            for reply in node.link.pipeline(commands)
        )

    def _by_node(self, keys: list[AnyStr]) -> dict[Node, list[tuple[Argument, ...]]]:
        shares: dict[Node, list[tuple[Argument, ...]]] = {}
        for key in keys:
            node = self._deployment.node_for(key.encode() if isinstance(key, str) else key)
            shares.setdefault(node, []).append(("UNLINK", key))
        return shares

    def _announce(self, keys: list[str]) -> None:
        link = self._deployment.nodes[0].link
        reply = announce_eviction(link, self._deployment.address.db, keys)
        if not (isinstance(reply, Refusal) and reply.code == "NOPERM"):
            link.expect("PUBLISH", reply)
        elif not self._warned:
            self._warned = True
            log.warning("Evictions are not announced: %s", BUS_GRANT)

    def look_at_servers(self) -> None:
        """A restart or a reshard must be noticed even while no row changes."""
        self._deployment.refresh()
        for node in self._deployment.nodes:
            node.link.call("PING")
            if "run_id" not in node.info:
                self._require_mark(node)
        if (marks := self._mark_keys()) != self._marks:  # after a reshard
            for key in set(self._marks.values()) - set(marks.values()):
                self._deployment.node_for(key).link.attempt("UNLINK", key)
            self._marks, self._marked = marks, {}
            self._mark()

    def _require_mark(self, node: Node) -> None:
        """A proxy that hides which process answers can also stay connected through a failover."""
        if (marked := self._marked.get(node)) and self._read_mark(node) < marked:
            raise CannotFinish(f"{node.endpoint} has lost writes")

    def _read_mark(self, node: Node) -> int:
        stored = node.link.call("GET", self._marks[node]) or b""
        return int(stored) if stored.isdigit() else 0

    @property
    def servers(self) -> list[str]:
        """These differ after a restart or a failover."""
        return [_identity(node) for node in self._deployment.nodes]

    def count_batch(self) -> int:
        """Mark the evictions so far on each server. A full one may refuse, which costs a sweep."""
        self.batches += 1
        self._mark()
        return self.batches

    def _mark(self) -> None:
        for node, key in self._marks.items():
            if not isinstance(node.link.attempt("SET", key, self.batches), Refusal):
                self._marked[node] = self.batches

    def who_went_back(self, found: Installation) -> Literal["Redis", "Postgres"] | None:
        """Which of them lacks batches that the other knows of. Counts on from the highest mark."""
        self._installation = found.installation
        self._marks = self._mark_keys()
        forgot, self.batches = False, found.batches
        for node in self._marks:
            mark = self._marked[node] = self._read_mark(node)
            # In the same process, a mark can only have been evicted.
            same = bool(node.info.text("run_id")) and _identity(node) in found.servers
            forgot |= mark < found.batches and not same
            self.batches = max(self.batches, mark)
        if forgot:
            return "Redis"
        # One batch may have been under way when its follower died.
        return "Postgres" if self.batches > found.batches + 1 else None

    def remove_marks(self) -> None:
        for node, key in self._marks.items():
            node.link.call("UNLINK", key)

    def _mark_keys(self) -> dict[Node, bytes]:
        """A key on each shard."""
        marks: dict[Node, bytes] = {}
        numbers = count()
        shards = sum(1 for node in self._deployment.nodes if node.slots) or 1
        while len(marks) < shards:
            key = f"{OWN}follow:{self._installation}:{{{next(numbers)}}}".encode()
            marks.setdefault(self._deployment.node_for(key), key)
        return marks


def _identity(node: Node) -> str:
    return f"{node.info.text('run_id')}/{node.info.text('master_replid')}"
