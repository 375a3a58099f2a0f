"""Sends each command to the server that holds its key."""

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from cachectl.client.runtime import STATE_LOCK, Runtime
from cachectl.client.telemetry import Telemetry
from cachectl.client.transport.connections import Command
from cachectl.client.transport.pool import Lane, Pool, has_code, is_read_only
from cachectl.client.transport.target import Target
from cachectl.protocol import cluster, connecting, names
from cachectl.protocol.address import Endpoint
from cachectl.protocol.cluster import slot_of
from cachectl.protocol.faults import ConnectionFault, Refusal, SetupFault
from cachectl.protocol.settings import Settings

_MAX_REDIRECTS = 3
_DISCOVERY_INTERVAL_S = 0.5
_LONGEST_FAILOVER_S = 10  # an address that leads to a replica for longer is the wrong one


def _key_of(command: Command) -> bytes:
    key = command[3] if command[0] in (b"EVALSHA", b"EVAL") else command[1]
    assert isinstance(key, bytes)
    return key


class Router:
    """Takes a server for standalone until it answers MOVED, so a cluster needs no detection."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        runtime: Runtime,
        telemetry: Telemetry,
        on_new_primary: Callable[[], None] | None = None,
    ) -> None:
        self._on_new_primary = on_new_primary
        self._target, self._telemetry = target, telemetry
        self._parts = settings, runtime, telemetry
        self._sentinels = [Pool(d.address.endpoints[0], d, *self._parts) for d in target.sentinels]
        self._pools: dict[Endpoint, Pool] = {}
        self._closed = self._troubled = False
        seeds = [self._pool(each) for each in target.address.endpoints if not self._sentinels]
        self._primary = seeds[0] if seeds else None
        self._no_primary: Exception = ConnectionFault("no Sentinel has been asked")
        self._owners: list[Pool] = []  # by slot; empty unless this is a cluster
        self._discovered_at = -_DISCOVERY_INTERVAL_S
        self._read_only_at = (-float("inf"),) * 2  # first, and last
        self._turn = itertools.count()

    @property
    def pools(self) -> list[Pool]:
        return list(self._pools.values())

    @property
    def is_standalone(self) -> bool:
        """As far as it knows yet."""
        return not self._owners

    @property
    def is_one_server(self) -> bool:
        """Known to hold every key. A proxy in front of several has no replication id."""
        return not self._owners and self._primary is not None and self._primary.has_a_history

    async def on_the_primary(self, commands: Sequence[Command], lane: Lane) -> list[Any]:
        """With no redirect followed."""
        return await self._owner_of(b"").execute(commands, lane)

    async def primaries(self) -> list[Pool] | Exception:
        (reply,) = await self.execute([(b"GET", names.totals_key(""))])
        if isinstance(reply, ConnectionFault) or self._primary is None:
            return reply  # type: ignore[no-any-return]
        # A node that holds that key has not said that it is part of a cluster.
        await self._read_slots(self._primary, surely_a_cluster=False)
        return list(set(self._owners)) or [self._primary]

    @property
    def breaker_open(self) -> bool:
        return any(pool.breaker_open for pool in self.pools)

    async def execute(self, commands: Sequence[Command], lane: Lane = "normal") -> list[Any]:
        """A reply or an exception for each command, whose first argument is bytes: its key.

        The commands for one server take one round trip. A command with no argument, such as
        TIME, goes where the one before it went.
        """
        if self._owners:
            replies = await self._scatter(commands, lane)
        elif pool := self._primary or await self._ask_sentinels():
            replies = await pool.execute(commands, lane)
        else:
            return [self._no_primary] * len(commands)
        for reply in replies:
            if isinstance(reply, Exception):
                return await self._recover(commands, replies, lane)
        return replies

    async def publish(self, channel: bytes, message: bytes, near_key: bytes) -> Any:
        """Subscribers are on the channel's home node, so from there they hear it soonest.

        Any node of a cluster will do, though, such as that of a key which was just reached.
        """
        # A server answers its clients in reverse order. With a reply already due to us, the
        # subscribers have the message before we have its confirmation.
        commands: list[Command] = [(b"PING",), (b"PUBLISH", channel, message)]
        home, near = self._owner_of(channel), self._owner_of(near_key)
        _, reply = await home.execute(commands)
        if isinstance(reply, ConnectionFault) and near is not home:
            _, reply = await near.execute(commands)
        return reply

    async def pool_to_subscribe_on(self, channel: bytes, *, at_home: bool) -> Pool | None:
        """The channel's home node, or else another server on each call."""
        if self._sentinels:
            return self._primary or await self._ask_sentinels()
        if at_home:
            # It changes nothing, and counts as no read. A cluster answers MOVED.
            await self.execute([(b"PEXPIRE", channel, 1)])
            return self._owner_of(channel)
        pools = self.pools
        return pools[next(self._turn) % len(pools)]

    def _owner_of(self, key: bytes) -> Pool:
        pool = self._owners[slot_of(key)] if self._owners else self._primary
        assert pool is not None
        return pool

    async def check_health(self) -> None:
        for pool in [*self.pools, *self._sentinels]:
            await pool.probe()
        if perf_counter() - self._discovered_at < _DISCOVERY_INTERVAL_S:
            return
        troubled, self._troubled = self._troubled or self.breaker_open, False
        if self._sentinels:
            # Even without trouble: after a planned failover the old primary still takes writes.
            await self._ask_sentinels()
        elif troubled and (self._owners or len(self._pools) > 1):
            for pool in self.pools:
                if await self._read_slots(pool):
                    break

    async def close(self) -> None:
        self._closed = True
        for pool in [*self.pools, *self._sentinels]:
            await pool.close()

    def _pool(self, endpoint: Endpoint, sentinel: Endpoint | None = None) -> Pool:
        with STATE_LOCK:
            if endpoint not in self._pools:
                entry = sentinel or self._target.address.endpoints[0]
                dialer = self._target.dialer_for(endpoint, entry)
                pool = Pool(endpoint, dialer, *self._parts, self._on_new_primary)
                pool.closed = self._closed
                self._pools[endpoint] = pool
            return self._pools[endpoint]

    def _member(self, announced: Endpoint) -> Pool:
        remap = self._target.remap
        return self._pool(
            Endpoint(*remap((announced.host, announced.port))) if remap else announced
        )

    def _named_in(self, redirect: Refusal) -> Pool:
        assert self._primary is not None
        host, _, port = str(redirect).split()[2].rpartition(":")
        return self._member(cluster.announced(host, port, self._primary.endpoint))

    async def _keep_only(self, pools: set[Pool]) -> None:
        with STATE_LOCK:
            gone = [self._pools.pop(pool.endpoint) for pool in self.pools if pool not in pools]
        for pool in gone:
            await pool.close()

    async def _scatter(self, commands: Sequence[Command], lane: Lane) -> list[Any]:
        shares: dict[Pool, list[int]] = {}
        for index, command in enumerate(commands):
            if len(command) > 1:
                share = shares.setdefault(self._owners[slot_of(_key_of(command))], [])
            share.append(index)
        replies: list[Any] = [None] * len(commands)
        for pool, indexes in shares.items():
            answers = await pool.execute([commands[index] for index in indexes], lane)
            for index, answer in zip(indexes, answers, strict=True):
                replies[index] = answer
        return replies

    async def _recover(
        self, commands: Sequence[Command], replies: list[Any], lane: Lane
    ) -> list[Any]:
        self._troubled = True
        if any(map(is_read_only, replies)):
            old = self._primary
            if self._sentinels and (new := await self._ask_sentinels()) and new is not old:
                return await new.execute(commands, lane)
            self._note_read_only()
        for _ in range(_MAX_REDIRECTS):
            await self._follow_redirects(commands, replies, lane)
        for command, reply in zip(commands, replies, strict=True):
            if fault := setup_fault(command, reply):
                self._telemetry.setup_failed(fault)
        return replies

    def _note_read_only(self) -> None:
        now, (first, last) = perf_counter(), self._read_only_at
        self._read_only_at = first, _ = (first if now - last < _LONGEST_FAILOVER_S else now), now
        if now - first >= _LONGEST_FAILOVER_S:
            self._telemetry.setup_failed(ON_A_REPLICA)

    async def _follow_redirects(
        self, commands: Sequence[Command], replies: list[Any], lane: Lane
    ) -> None:
        if moved := [index for index, reply in enumerate(replies) if has_code(reply, "MOVED")]:
            keyless = [i + 1 for i in moved if i + 1 < len(commands) and not commands[i + 1][1:]]
            # With that shard down, the map must come from the node that sent us there.
            for source in (self._named_in(replies[moved[0]]), self._primary):
                if source and await self._read_slots(source):
                    moved = sorted(moved + keyless)
                    again = await self._scatter([commands[index] for index in moved], lane)
                    for index, reply in zip(moved, again, strict=True):
                        replies[index] = reply
                    break
        for index, reply in enumerate(replies):
            if has_code(reply, "ASK"):
                asking = [(b"ASKING",), commands[index]]
                _, replies[index] = await self._named_in(reply).execute(asking, lane)

    async def _read_slots(self, source: Pool, *, surely_a_cluster: bool = True) -> bool:
        self._discovered_at = perf_counter()
        (ranges,) = await source.execute([(b"CLUSTER", b"SLOTS")])
        if (
            surely_a_cluster
            and isinstance(ranges, Refusal)
            and (why := ranges.barred("CLUSTER SLOTS"))
        ):
            self._telemetry.setup_failed(SetupFault(why))
        if isinstance(ranges, Exception) or not ranges:
            return False
        owners = [source] * cluster.SLOTS
        for slots, (primary, *_) in cluster.shards(ranges, source.endpoint):
            owners[slots.start : slots.stop] = [self._member(primary)] * len(slots)
        # Slots that move between primaries take their keys as they are.
        if self._on_new_primary and self._owners and set(owners) - set(self._owners):
            self._on_new_primary()
        self._owners, self._primary = owners, source
        await self._keep_only({*owners, source})
        return True

    async def _ask_sentinels(self) -> Pool | None:
        self._discovered_at = perf_counter()
        query = connecting.primary_query(self._target.address)
        for sentinel in self._sentinels:
            (answer,) = await sentinel.execute([query])
            if isinstance(answer, list):
                primary = Endpoint(answer[0].decode(), int(answer[1]))
                if self._on_new_primary and self._primary and self._primary.endpoint != primary:
                    self._on_new_primary()
                self._primary = self._pool(primary, sentinel.endpoint)
                await self._keep_only({self._primary})
                break
            if not isinstance(answer, ConnectionFault):
                why = answer.reason("SENTINEL") if answer else f"it has no service '{query[2]}'"
                answer = SetupFault(f"cannot use the Sentinel at {sentinel.endpoint}: {why}")
                self._telemetry.setup_failed(answer)
            self._no_primary = answer
        return self._primary


ON_A_REPLICA = SetupFault("the address leads to a replica", "Use the primary's.")


def setup_fault(command: Command, reply: object) -> SetupFault | None:
    assert isinstance(command[0], bytes)
    if command[0] == b"INFO":  # the library does without
        return None
    why = reply.barred(command[0].decode()) if isinstance(reply, Refusal) else None
    return SetupFault(why) if why else None
