"""Where a cache's Redis is, from a URL or from the application's client."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import redis
import redis.asyncio

from cachectl.client.transport.dialer import Dialer
from cachectl.errors import CacheUsageError, UsageError
from cachectl.protocol import connecting
from cachectl.protocol.address import Endpoint, RedisAddress, parse_url

Server = str | RedisAddress | redis.Redis | redis.RedisCluster
AsyncServer = str | RedisAddress | redis.asyncio.Redis | redis.asyncio.RedisCluster

# A client's options that tie a connection to that client's own pool, retries or address.
_NOT_COPIED = (
    *("host", "port", "path", "connection_", "max_connections", "response_callbacks"),
    *("retry", "maint", "orig_", "oss_", "himport", "parser_class", "lib_", "cache"),
)


@dataclass(frozen=True)
class Target:
    """`dialer` is for the servers that hold keys. Each Sentinel has one of its own."""

    dialer: Dialer
    sentinels: tuple[Dialer, ...] = ()
    remap: Callable[[tuple[str, int]], tuple[str, int]] | None = None

    @property
    def address(self) -> RedisAddress:
        return self.dialer.address

    def dialer_for(self, member: Endpoint, entry: Endpoint) -> Dialer:
        return replace(self.dialer, address=connecting.of_member(self.address, member, entry))


def target_of(server: object, *, asynchronous: bool) -> Target:
    api: Any = redis.asyncio if asynchronous else redis
    if isinstance(server, str):
        try:
            server = parse_url(server)
        except UsageError as error:
            raise CacheUsageError(str(error), error.hint) from None
    if isinstance(server, RedisAddress):
        own = connecting.of_sentinel(server)
        sentinels = (replace(own, endpoints=(each,)) for each in own.endpoints if own.service)
        return Target(
            Dialer(server, asynchronous), tuple(Dialer(s, asynchronous) for s in sentinels)
        )
    if isinstance(server, api.RedisCluster):
        return _from_cluster(server, asynchronous)
    if isinstance(server, api.Redis):
        return _from_pool(server.connection_pool, api)
    given = f"{type(server).__module__}.{type(server).__name__}"
    raise CacheUsageError(
        f"expected a Redis URL or a {api.__name__} client, not {given}",
        "Cache takes a blocking client, and AsyncCache an asyncio one.",
    )


def _copy(kind: type, options: Mapping[str, Any], address: RedisAddress) -> Dialer:
    kept = {name: value for name, value in options.items() if not name.startswith(_NOT_COPIED)}
    asynchronous = issubclass(kind, redis.asyncio.connection.AbstractConnection)
    return Dialer(replace(address, db=int(options.get("db") or 0)), asynchronous, (kind, kept))


def _from_pool(pool: Any, api: Any) -> Target:
    options = pool.connection_kwargs
    if not isinstance(pool, api.SentinelConnectionPool):
        tcp = Endpoint(options.get("host", "localhost"), int(options.get("port", 6379)))
        address = RedisAddress((Endpoint(options["path"]) if "path" in options else tcp,))
        return Target(_copy(pool.connection_class, options, address))
    if not pool.is_master:
        raise CacheUsageError("the Sentinel client points at replicas", "Use master_for().")
    kind = (
        api.SSLConnection
        if issubclass(pool.connection_class, api.SSLConnection)
        else api.Connection
    )
    found = [
        _from_pool(each.connection_pool, api).dialer for each in pool.sentinel_manager.sentinels
    ]
    address = replace(found[0].address, service=pool.service_name)
    return Target(_copy(kind, options, address), tuple(found))


def _from_cluster(client: Any, asynchronous: bool) -> Target:
    manager = client.nodes_manager
    source = client.get_default_node() or next(iter(manager.startup_nodes.values()))
    if not asynchronous:
        source = client.get_redis_connection(source).connection_pool
    options = {**source.connection_kwargs, "redis_connect_func": None}
    seeds = tuple(Endpoint(node.host, int(node.port)) for node in manager.startup_nodes.values())
    dialer = _copy(source.connection_class, options, RedisAddress(seeds))
    return Target(dialer, remap=manager.address_remap)
