"""Reads cached values in bounded batches, and removes one only if it is unchanged."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachectl.errors import CannotFinish
from cachectl.protocol import entries
from cachectl.protocol.entries import Entry
from cachectl.protocol.faults import Refusal
from cachectl.protocol.names import OWN_PREFIX
from cachectl.servers.announcing import announce_eviction
from cachectl.servers.link import Argument, Link
from cachectl.servers.throttle import Throttle
from cachectl.servers.topology import Deployment, Node
from cachectl.units import format_size

MOST_BYTES = 1 << 20  # of one value, and of one call's replies
_MOST_TAGS = 1000  # whose records one call reads
_BYTES_OF_A_FIELD = 1000  # assumed, where the server gives no sizes
DENIED = "the ACL denies it"
TOUCHES = "Without CLIENT NO-TOUCH (Redis 7.2), reading a key counts as a use of it."
_READS = {b"string": ("GETRANGE", 0, MOST_BYTES), b"hash": ("HGETALL",)}


@dataclass(frozen=True)
class Stored:
    """One of `value`, `entry` and `problem` is set."""

    life_s: float
    value: bytes | dict[bytes, bytes] | None = field(default=None, repr=False)
    entry: Entry | None = field(default=None, repr=False)  # the library's
    problem: str | None = None

    @property
    def digest(self) -> bytes:
        """Of its content, which a load lock does not change."""
        content = (self.entry.kind, self.entry.payload) if self.entry else self.value
        text = repr(sorted(content.items()) if isinstance(content, dict) else content)
        return hashlib.blake2b(text.encode(), digest_size=16).digest()


class ValueReader:
    def __init__(self, deployment: Deployment, max_load: float) -> None:
        self._deployment = deployment
        self._links = {node: node.open_link() for node in deployment.nodes}
        self._throttles = {n: Throttle(max_load, n.round_trips_s[0]) for n in deployment.nodes}
        replies = [link.attempt("CLIENT", "NO-TOUCH", "ON") for link in self._links.values()]
        self.touches = any(isinstance(reply, Refusal) for reply in replies)

    def read(self, keys: Sequence[bytes]) -> dict[bytes, Stored]:
        """Leaves out those that have gone, and entries that the library would not serve."""
        shares: dict[Node, list[bytes]] = {}
        for key in keys:
            shares.setdefault(self._deployment.node_for(key), []).append(key)
        found = {k: v for node, share in shares.items() for k, v in self._read_from(node, share)}
        tags: dict[Node, list[str]] = {}
        for tag in {tag for each in found.values() if each.entry for tag in each.entry.tags}:
            tags.setdefault(self._deployment.node_for(tag.encode()), []).append(tag)
        versions: dict[str, Any] = {}
        for node, named in tags.items():
            for start in range(0, len(named), _MOST_TAGS):
                batch = named[start : start + _MOST_TAGS]
                versions.update(
                    zip(batch, self._ask(node, [("GET", t) for t in batch]), strict=True)
                )
        return {key: each for key, each in found.items() if _is_served(each.entry, versions)}

    def _ask(self, node: Node, commands: Sequence[tuple[Argument, ...]]) -> list[Any]:
        with self._throttles[node].turn():
            # By this, a running hitrate knows whose reads they are, on any version and by any name.
            return self._links[node].pipeline([("PING", OWN_PREFIX), *commands])[1:]

    def _read_from(self, node: Node, keys: list[bytes]) -> Iterator[tuple[bytes, Stored]]:
        probes = [
            probe for k in keys for probe in (("TYPE", k), ("PTTL", k), ("MEMORY", "USAGE", k))
        ]
        replies = self._ask(node, probes)
        batch: list[tuple[bytes, bytes, int]] = []
        batch_bytes = 0
        for key, kind, pttl_ms, size in zip(keys, *(replies[n::3] for n in range(3)), strict=True):
            if refusal := next((r for r in (kind, pttl_ms) if isinstance(r, Refusal)), None):
                yield key, Stored(math.inf, problem=_refused(refusal, "TYPE"))
            elif kind == b"none" or pttl_ms == -2 or size is None:
                continue
            elif kind not in _READS:
                yield (
                    key,
                    Stored(_life_s(pttl_ms), problem=f"it is a {kind.decode(errors='replace')}"),
                )
            elif (size := self._size(node, key, kind, size)) > MOST_BYTES:
                yield key, Stored(_life_s(pttl_ms), problem=f"it is over {format_size(MOST_BYTES)}")
            else:
                if batch_bytes + size > MOST_BYTES:
                    yield from self._values(node, batch)
                    batch, batch_bytes = [], 0
                batch.append((key, kind, pttl_ms))
                batch_bytes += size
        yield from self._values(node, batch)

    def _size(self, node: Node, key: bytes, kind: bytes, usage: Any) -> int:
        if isinstance(usage, int):
            return usage
        (length,) = self._ask(node, [("STRLEN" if kind == b"string" else "HLEN", key)])
        return (
            length * (1 if kind == b"string" else _BYTES_OF_A_FIELD) if type(length) is int else 0
        )

    def _values(
        self, node: Node, batch: list[tuple[bytes, bytes, int]]
    ) -> Iterator[tuple[bytes, Stored]]:
        commands: list[tuple[Argument, ...]] = [
            (_READS[kind][0], key, *_READS[kind][1:]) for key, kind, _ in batch
        ]
        for (key, kind, pttl_ms), reply in zip(batch, self._ask(node, commands), strict=True):
            stored = Stored(_life_s(pttl_ms))
            if isinstance(reply, Refusal):
                yield key, replace(stored, problem=_refused(reply, str(_READS[kind][0])))
            elif isinstance(reply, list):
                if reply:
                    yield (
                        key,
                        Stored(stored.life_s, dict(zip(reply[::2], reply[1::2], strict=True))),
                    )
            elif entry := entries.parse(reply, pttl_ms):
                yield key, Stored(entry.fresh_s, entry=entry)
            elif reply or self._ask(node, [("EXISTS", key)]) == [1]:  # gone reads as empty too
                yield key, Stored(stored.life_s, reply)

    def evict_if_unchanged(self, key: bytes, digest: bytes) -> bool:
        link: Link = self._links[self._deployment.node_for(key)]
        link.call("WATCH", key)
        now = self.read([key]).get(key)
        if now is None or now.problem or now.digest != digest:
            link.call("UNWATCH")
            return False
        replies = link.pipeline([("MULTI",), ("UNLINK", key), ("EXEC",)])
        *_, done = (
            link.expect(*pair) for pair in zip(("MULTI", "UNLINK", "EXEC"), replies, strict=True)
        )
        if done and now.entry:  # processes may hold copies of it
            announce_eviction(link, self._deployment.address.db, [key.decode(errors="replace")])
        return bool(done)


def _life_s(pttl_ms: int) -> float:
    return math.inf if pttl_ms < 0 else pttl_ms / 1000


def _refused(refusal: Refusal, command: str) -> str:
    """A refusal of the command itself would meet every key."""
    if refusal.denies_key:
        return DENIED
    if refusal.code == "NOPERM":
        raise CannotFinish(refusal.reason(command))
    return f"Redis answered {refusal.code}"


def _is_served(entry: Entry | None, versions: dict[str, Any]) -> bool:
    if entry is None:
        return True
    return entry.fresh_s > 0 and all(versions[tag] == was for tag, was in entry.tags.items())
