"""Finds the servers behind an address: one node, Sentinel's primary, or a whole cluster."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from cachectl.errors import CannotFinish, UsageError, did_you_mean
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.cluster import SLOTS, announced, shards, slot_of
from cachectl.protocol.connecting import (
    may_lie_beyond_a_tunnel,
    of_member,
    of_sentinel,
    primary_query,
)
from cachectl.protocol.faults import ConnectionFault, LoginFault, Refusal, Unreachable, how_to_map
from cachectl.protocol.providers import Provider, recognise
from cachectl.servers.info import Info, fields_in
from cachectl.servers.link import Link
from cachectl.servers.redirects import Redirects

DEFAULT_TIMEOUT_S = 5.0
_MEMBER = re.compile(r"^(\w+) (\S*):(\d+)@", re.MULTILINE)
_MIGRATING_TO = re.compile(r"\[\d+->-(\w+)\]")


class Node:
    """A connected server. `info` was read first, before any probe could change its counters."""

    def __init__(
        self,
        endpoint: Endpoint,
        address: RedisAddress,
        timeout_s: float,
        greeting: Sequence[tuple[str, ...]] = (),
        saved_at_ms: int | None = None,
    ) -> None:
        """The last two are for a server that holds a dump: its clock stands at `saved_at_ms`."""
        self._greeting, self.saved_at_ms = greeting, saved_at_ms
        self.endpoint = endpoint
        self.address = address
        self.timeout_s = timeout_s
        self.slots: list[range] = []
        self.replica_endpoints: list[Endpoint] = []
        self._links: list[Link] = []
        self._open_elsewhere: Callable[[Endpoint], Link] | None = None
        self.link = self.open_link()
        asked_at = time.monotonic()
        reply = self.link.attempt("INFO", "all")
        if isinstance(reply, Refusal) and reply.code == "ERR":
            reply = self.link.attempt("INFO")
        self.info_problem = reply.reason("INFO") if isinstance(reply, Refusal) else None
        self.info = Info() if self.info_problem else Info.parse(reply)
        self.info_read_at = time.monotonic()
        said = {} if self.info_problem else fields_in(reply)
        if provider := address.provider or recognise(address.name, said):
            self.address = replace(address, provider_id=provider.id)
            self.link.word_refusals_for(provider)
        server_s = (self.info.number("server_time_usec") or 0) / 1e6 or time.time()
        self._clock_offset_s = server_s - asked_at
        if self.info.number("loading"):
            self.close()
            raise ConnectionFault(
                f"{endpoint} is still loading its data", "Try again when it is up."
            )
        self.round_trips_s = sorted(self._ping() for _ in range(5))

    def _ping(self) -> float:
        started = time.perf_counter()
        self.link.attempt("PING")
        return time.perf_counter() - started

    def now_ms(self) -> int:
        """The server's clock, never behind it and ahead by at most a round trip."""
        return self.saved_at_ms or int((time.monotonic() + self._clock_offset_s) * 1000) + 1

    @property
    def is_replica(self) -> bool:
        return self.info.text("role") in ("slave", "replica")

    def lacks_figures(self, *names: str) -> str | None:
        """Why those fields of INFO cannot all be had."""
        return self.info_problem or self.info.lacks(*names)

    def open_link(self) -> Link:
        """Another connection, closed with the node."""
        self._links.append(Link(self.endpoint, self.address, self.timeout_s))
        for command in self._greeting:
            self._links[-1].call(*command)
        if self._open_elsewhere:
            self._links[-1].redirects = Redirects(self.endpoint, self._open_elsewhere)
        return self._links[-1]

    def follow_redirects(self, open_elsewhere: Callable[[Endpoint], Link]) -> None:
        self._open_elsewhere = open_elsewhere
        self.link.redirects = Redirects(self.endpoint, open_elsewhere)

    def receivers(self) -> set[Endpoint]:
        """Of the slots that it is handing over. Only it knows, and a managed one may not say."""
        reply = self.link.attempt("CLUSTER", "NODES")
        text = "" if isinstance(reply, Refusal) else reply.decode()
        members = {
            id: announced(host, port, self.endpoint) for id, host, port in _MEMBER.findall(text)
        }
        return {members[id] for id in _MIGRATING_TO.findall(text) if id in members}

    def close_link(self, link: Link) -> None:
        link.close()
        self._links = [each for each in self._links if each is not link]

    def close(self) -> None:
        for link in self._links:
            link.close()


@dataclass
class Deployment:
    """`nodes` hold the keys: a cluster's primaries, or else the one server, even a replica."""

    address: RedisAddress
    mode: Literal["standalone", "sentinel", "cluster"]
    nodes: list[Node]
    unreachable: dict[Endpoint, str] = field(default_factory=dict)
    unassigned_slots: int = 0

    @property
    def provider(self) -> Provider | None:
        return self.nodes[0].address.provider

    def require_writable(self) -> None:
        """For commands that change keys, which must reach every one of them."""
        if self.unreachable:
            raise ConnectionFault(f"a shard is down: {next(iter(self.unreachable.values()))}")
        for node in self.nodes:
            if node.is_replica:
                primary = f"{node.info.text('master_host')}:{node.info.text('master_port')}"
                raise UsageError(f"{node.endpoint} is a replica", f"Use its primary, {primary}.")

    def node_for(self, key: bytes) -> Node:
        if self.mode != "cluster":
            return self.nodes[0]
        slot = slot_of(key)
        for node in self.nodes:
            if any(slot in owned for owned in node.slots):
                return node
        raise ConnectionFault(f"no shard that can be reached serves slot {slot}")

    def refresh(self) -> None:
        """Catches up with a reshard. Raises if a primary has left, as it does in a failover."""
        if self.mode != "cluster":
            return
        slots = self.nodes[0].link.call("CLUSTER", "SLOTS")
        ranges, _ = _ranges_and_replicas(slots, self.address.endpoints[0])
        known = {node.endpoint: node for node in self.nodes}
        if left := {node.endpoint for node in self.nodes if node.slots} - ranges.keys():
            raise ConnectionFault(f"{left.pop()} no longer serves any slot of the cluster")
        for endpoint, owned in ranges.items():
            if endpoint not in known:
                known[endpoint] = self._member(endpoint)
                self.nodes.append(known[endpoint])
            known[endpoint].slots = owned

    def join_receivers(self) -> set[Endpoint]:
        """The nodes that slots are moving to. A new one holds keys before it has a slot."""
        receivers = {endpoint for node in self.nodes for endpoint in node.receivers()}
        for endpoint in receivers.difference(self.unreachable, (n.endpoint for n in self.nodes)):
            with contextlib.suppress(ConnectionFault):  # then nobody can read its keys either
                self.nodes.append(self._member(endpoint))
        return receivers

    def _member(self, endpoint: Endpoint) -> Node:
        return _member(self.address, endpoint, self.nodes[0].timeout_s)

    def may_hold(self, key: bytes) -> bool:
        """A check that the server counts as neither a hit nor a miss, where it allows that."""
        link = self.node_for(key).link
        size = link.attempt("MEMORY", "USAGE", key)
        return link.attempt("TYPE", key) != b"none" if isinstance(size, Refusal) else bool(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for node in self.nodes:
            node.close()


def connect(address: RedisAddress, timeout_s: float | None = None) -> Deployment:
    timeout_s = timeout_s or address.timeout_s or DEFAULT_TIMEOUT_S
    if address.service is not None:
        return Deployment(address, "sentinel", [_ask_sentinels(address, timeout_s)])
    node = Node(address.endpoints[0], address, timeout_s)
    mode = node.info.text("redis_mode") or node.info.text("server_mode")
    if mode == "standalone":
        return Deployment(address, "standalone", [node])
    if mode == "sentinel":
        service = node.info.record("master0").get("name", "SERVICE")
        node.close()
        raise UsageError(
            f"{node.endpoint} is a Sentinel, which holds no keys",
            f"Use -u redis+sentinel://{node.endpoint}/{service}/0",
        )
    slots = node.link.attempt("CLUSTER", "SLOTS")
    if isinstance(slots, Refusal) and mode != "cluster":
        return Deployment(address, "standalone", [node])
    node.close()
    address = node.address  # with its provider
    if isinstance(slots, Refusal):
        raise CannotFinish(f"cannot find the cluster's shards: {slots.reason('CLUSTER SLOTS')}")
    return _join_cluster(address, slots, timeout_s)


def _member(address: RedisAddress, endpoint: Endpoint, timeout_s: float) -> Node:
    def login(to: Endpoint) -> RedisAddress:
        return of_member(address, to, address.endpoints[0])

    node = Node(endpoint, login(endpoint), timeout_s)
    node.follow_redirects(lambda other: Link(other, login(other), timeout_s))
    return node


def _ranges_and_replicas(
    slots: list[Any], entry: Endpoint
) -> tuple[dict[Endpoint, list[range]], dict[Endpoint, list[Endpoint]]]:
    """By primary."""
    ranges: dict[Endpoint, list[range]] = {}
    replicas: dict[Endpoint, list[Endpoint]] = {}
    for owned, (primary, *others) in shards(slots, entry):
        ranges.setdefault(primary, []).append(owned)
        replicas[primary] = others
    return ranges, replicas


def _join_cluster(address: RedisAddress, slots: list[Any], timeout_s: float) -> Deployment:
    ranges, replicas = _ranges_and_replicas(slots, address.endpoints[0])
    if not ranges:
        raise CannotFinish(f"the cluster at {address.endpoints[0]} has no slots assigned")
    deployment = Deployment(address, "cluster", [])
    deployment.unassigned_slots = SLOTS - sum(len(r) for owned in ranges.values() for r in owned)
    # Together, so that several dead shards cost one timeout.
    with ThreadPoolExecutor(16) as pool:
        joining = {e: pool.submit(_member, address, e, timeout_s) for e in ranges}
    faults: dict[Endpoint, ConnectionFault] = {}
    for endpoint, future in joining.items():
        try:
            node = future.result()
        except ConnectionFault as error:
            faults[endpoint] = error
            deployment.unreachable[endpoint] = str(error)
        else:
            node.slots, node.replica_endpoints = ranges[endpoint], replicas[endpoint]
            deployment.nodes.append(node)
    beyond = [each for each in ranges if may_lie_beyond_a_tunnel(address, each)]
    # One announced address that answers shows that the others are down, and not out of reach.
    is_direct = any(address.route(n.endpoint) == n.endpoint for n in deployment.nodes)
    if beyond and not is_direct and all(isinstance(faults[each], Unreachable) for each in beyond):
        deployment.close()
        raise ConnectionFault(
            f"the cluster at {address.endpoints[0]} announces addresses that cannot be reached "
            f"from here: {faults[beyond[0]]}",
            how_to_map(beyond),
        )
    if not deployment.nodes:
        first = next(iter(faults.values()))
        if isinstance(first, LoginFault):
            raise first
        raise ConnectionFault(
            f"no primary of the cluster answers: {first}",
            "The addresses that the cluster announces must be reachable from here.",
        )
    deployment.join_receivers()
    return deployment


def _ask_sentinels(address: RedisAddress, timeout_s: float) -> Node:
    problems = []
    for sentinel in address.endpoints:
        try:
            primary = _primary_according_to(sentinel, address, timeout_s)
            node = Node(primary, of_member(address, primary, sentinel), timeout_s)
        except ConnectionFault as error:
            problems.append(error)
            continue
        if not node.is_replica:
            return node
        node.close()
        problems.append(
            ConnectionFault(f"{primary} is not a primary now", "A failover is under way.")
        )
    raise type(problems[-1])("; ".join(dict.fromkeys(map(str, problems))), problems[-1].hint)


def _primary_according_to(sentinel: Endpoint, address: RedisAddress, timeout_s: float) -> Endpoint:
    link = Link(sentinel, of_sentinel(address), timeout_s)
    try:
        reply = link.attempt(*primary_query(address))
        if isinstance(reply, Refusal):
            raise UsageError(f"{sentinel} is not a usable Sentinel: {reply.reason('SENTINEL')}")
        if reply is None:
            known = Info.parse(link.call("INFO")).records("master").values()
            raise UsageError(
                f"the Sentinel at {sentinel} has no service '{address.service}'",
                did_you_mean(address.service or "", [r["name"] for r in known if "name" in r]),
            )
        return Endpoint(reply[0].decode(), int(reply[1]))
    finally:
        link.close()
