"""Sends each command to the server that holds its key."""

import itertools
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError

from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.settings import Settings
from cachectl.client.transport.links import Command
from cachectl.client.transport.node import Lane, Node, Unavailable
from cachectl.client.transport.target import Target
from cachectl.servers.address import Endpoint

_MAX_REDIRECTS = 3
_DISCOVERY_INTERVAL_S = 0.5


def _key_of(command: Command) -> bytes:
    key = command[3] if command[0] in (b"EVALSHA", b"EVAL") else command[1]
    assert isinstance(key, bytes)
    return key


class Router:
    """Takes a server for standalone until it answers MOVED, so a cluster needs no detection."""

    def __init__(self, target: Target, settings: Settings, runtime: Runtime) -> None:
        self._target = target
        self._settings = settings
        self._runtime = runtime
        self._sentinels = [Node(*each, settings, runtime) for each in target.sentinels]
        self._nodes: dict[Endpoint, Node] = {}
        self._closed = False
        seeds = [self._node(endpoint) for endpoint in target.seeds]
        self._primary = seeds[0] if seeds else None
        self._owners: list[Node] = []  # by slot; empty unless this is a cluster
        self._troubled = False
        self._discovered_at = -_DISCOVERY_INTERVAL_S
        self._turn = itertools.count()

    @property
    def breaker_open(self) -> bool:
        return any(node.breaker_open for node in list(self._nodes.values()))

    async def execute(self, commands: Sequence[Command], lane: Lane = "normal") -> list[Any]:
        """A reply or an exception for each command, whose first argument is bytes: its key.

        The commands for one server take one round trip. A command with no argument, such as
        TIME, goes where the one before it went.
        """
        if self._owners:
            replies = await self._scatter(commands, lane)
        elif node := self._primary or await self._ask_sentinels():
            replies = await node.execute(commands, lane)
        else:
            return [Unavailable("no Sentinel names a primary for the service")] * len(commands)
        for reply in replies:
            if isinstance(reply, Exception):
                return await self._redirect(commands, replies, lane)
        return replies

    async def publish(self, channel: bytes, message: bytes, near_key: bytes) -> Any:
        """Any node of a cluster will do, so use that of a key which was just reached."""
        node = self._owners[key_slot(near_key)] if self._owners else self._primary
        assert node is not None
        return (await node.execute([(b"PUBLISH", channel, message)]))[0]

    async def any_node(self) -> Node | None:
        """A server to subscribe on; another on each call, where there is a choice."""
        if self._sentinels:
            return self._primary or await self._ask_sentinels()
        nodes = list(self._nodes.values())
        return nodes[next(self._turn) % len(nodes)]

    async def check_health(self) -> None:
        for node in [*self._nodes.values(), *self._sentinels]:
            await node.check()
        if perf_counter() - self._discovered_at < _DISCOVERY_INTERVAL_S:
            return
        troubled, self._troubled = self._troubled or self.breaker_open, False
        if self._sentinels:
            # Even without trouble: after a planned failover the old primary still takes writes.
            await self._ask_sentinels()
        elif troubled and (self._owners or len(self._nodes) > 1):
            for node in list(self._nodes.values()):
                if await self._read_slots(node):
                    break

    def disown(self) -> None:
        """Stop using the connections, without touching them."""
        self._closed = True
        for node in [*self._nodes.values(), *self._sentinels]:
            node.closed = True

    async def close(self) -> None:
        self.disown()
        for node in [*self._nodes.values(), *self._sentinels]:
            await node.close()

    def _node(self, endpoint: Endpoint) -> Node:
        with STATE_LOCK:
            if endpoint not in self._nodes:
                node = Node(endpoint, self._target.dialer, self._settings, self._runtime)
                node.closed = self._closed
                self._nodes[endpoint] = node
            return self._nodes[endpoint]

    def _announced(self, host: str, port: int, by: Node | None) -> Node:
        # A node that does not know its own address announces none.
        place = (by.endpoint.host if by and host in ("", "?") else host, port)
        return self._node(Endpoint(*(self._target.remap(place) if self._target.remap else place)))

    async def _keep_only(self, nodes: set[Node]) -> None:
        with STATE_LOCK:
            gone = [node for node in self._nodes.values() if node not in nodes]
            for node in gone:
                del self._nodes[node.endpoint]
        for node in gone:
            await node.close()

    async def _scatter(self, commands: Sequence[Command], lane: Lane) -> list[Any]:
        shares: dict[Node, list[int]] = {}
        for index, command in enumerate(commands):
            if len(command) > 1:
                share = shares.setdefault(self._owners[key_slot(_key_of(command))], [])
            share.append(index)
        replies: list[Any] = [None] * len(commands)
        for node, indexes in shares.items():
            answers = await node.execute([commands[index] for index in indexes], lane)
            for index, answer in zip(indexes, answers, strict=True):
                replies[index] = answer
        return replies

    async def _redirect(
        self, commands: Sequence[Command], replies: list[Any], lane: Lane
    ) -> list[Any]:
        self._troubled = True
        for _ in range(_MAX_REDIRECTS):
            moved = [i for i, reply in enumerate(replies) if isinstance(reply, MovedError)]
            if moved:
                keyless = [
                    i + 1 for i in moved if i + 1 < len(commands) and not commands[i + 1][1:]
                ]
                moved = sorted(moved + keyless)
                first = replies[moved[0]]
                owner = self._announced(first.host, first.port, self._primary)
                # With that shard down, the map must come from the node that sent us there.
                for source in (owner, self._primary):
                    if source and await self._read_slots(source):
                        again = await self._scatter([commands[i] for i in moved], lane)
                        for index, reply in zip(moved, again, strict=True):
                            replies[index] = reply
                        break
            for index, reply in enumerate(replies):
                if type(reply) is AskError:
                    node = self._announced(reply.host, reply.port, self._primary)
                    _, replies[index] = await node.execute([(b"ASKING",), commands[index]], lane)
        return replies

    async def _read_slots(self, source: Node) -> bool:
        self._discovered_at = perf_counter()
        (ranges,) = await source.execute([(b"CLUSTER", b"SLOTS")])
        if isinstance(ranges, Exception) or not ranges:
            return False
        owners = [source] * REDIS_CLUSTER_HASH_SLOTS
        for first, last, (host, port, *_), *_ in ranges:
            owner = self._announced((host or b"").decode(), port, source)
            owners[first : last + 1] = [owner] * (last + 1 - first)
        self._owners, self._primary = owners, source
        await self._keep_only({*owners, source})
        return True

    async def _ask_sentinels(self) -> Node | None:
        self._discovered_at = perf_counter()
        question = (b"SENTINEL", b"GET-MASTER-ADDR-BY-NAME", self._target.service or "")
        for sentinel in self._sentinels:
            (answer,) = await sentinel.execute([question])
            if answer and not isinstance(answer, Exception):
                self._primary = self._node(Endpoint(answer[0].decode(), int(answer[1])))
                await self._keep_only({self._primary})
                break
        return self._primary
