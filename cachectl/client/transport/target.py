"""Where a cache's Redis is and how to connect, from a URL or from the application's client."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import redis
import redis.asyncio

from cachectl.client.errors import CacheUsageError
from cachectl.client.transport.links import AsyncLink, BlockingLink, Link
from cachectl.client.transport.named_tls import AsyncNamedConnection, NamedConnection
from cachectl.errors import UsageError
from cachectl.servers.address import Endpoint, RedisAddress, parse_url

Server = str | RedisAddress | redis.Redis | redis.RedisCluster
AsyncServer = str | RedisAddress | redis.asyncio.Redis | redis.asyncio.RedisCluster

# A client's options that tie a connection to that client's own pool, retries or address.
_NOT_COPIED = (
    *("host", "port", "path", "connection_", "max_connections", "response_callbacks"),
    *("retry", "maint", "orig_", "oss_", "himport", "parser_class", "lib_", "cache"),
)


@dataclass(frozen=True)
class Dialer:
    connection_class: type
    options: Mapping[str, Any] = field(repr=False)

    def link(self, endpoint: Endpoint, timeout_s: float) -> Link:
        """Connects on first use."""
        place: dict[str, Any] = {"path": endpoint.host}
        if endpoint.port:
            place = {"host": endpoint.host, "port": endpoint.port, "socket_keepalive": True}
        ours = {
            "socket_timeout": timeout_s,
            "socket_connect_timeout": timeout_s,
            "protocol": 2,
            "decode_responses": False,
            "health_check_interval": 0,
            "driver_info": None,
        }
        connection = self.connection_class(**{**self.options, **place, **ours})
        is_async = isinstance(connection, redis.asyncio.connection.AbstractConnection)
        return AsyncLink(connection) if is_async else BlockingLink(connection)


@dataclass(frozen=True)
class Target:
    """The first of `seeds` is tried first. With a `service` there are `sentinels` instead."""

    dialer: Dialer
    seeds: tuple[Endpoint, ...] = ()
    service: str | None = None
    sentinels: tuple[tuple[Endpoint, Dialer], ...] = ()
    remap: Callable[[tuple[str, int]], tuple[str, int]] | None = None

    @property
    def db(self) -> int:
        return int(self.dialer.options.get("db") or 0)


def target_of(server: object, *, asynchronous: bool) -> Target:
    api: Any = redis.asyncio if asynchronous else redis
    if isinstance(server, str):
        try:
            server = parse_url(server)
        except UsageError as error:
            raise CacheUsageError(str(error), error.hint) from None
    if isinstance(server, RedisAddress):
        return _from_address(server, api)
    if isinstance(server, api.RedisCluster):
        return _from_cluster(server, asynchronous)
    if isinstance(server, api.Redis):
        return _from_pool(server.connection_pool, api)
    given = f"{type(server).__module__}.{type(server).__name__}"
    raise CacheUsageError(
        f"expected a Redis URL or a {api.__name__} client, not {given}",
        "Cache takes a blocking client, and AsyncCache an asyncio one.",
    )


def _from_address(address: RedisAddress, api: Any) -> Target:
    kind = api.Connection if address.endpoints[0].port else api.UnixDomainSocketConnection
    tls: dict[str, Any] = {}
    if address.tls:
        kind = api.SSLConnection
        tls = {
            "ssl_ca_certs": address.tls.cacert,
            "ssl_certfile": address.tls.cert,
            "ssl_keyfile": address.tls.key,
            "ssl_cert_reqs": "none" if address.tls.insecure else "required",
            "ssl_check_hostname": not address.tls.insecure,
        }
        if address.tls.sni:
            kind = NamedConnection if api is redis else AsyncNamedConnection
            tls["server_name"] = address.tls.sni
    login = {"username": address.username, "password": address.password, "db": address.db}
    dialer = Dialer(kind, tls | login)
    if address.service is None:
        return Target(dialer, address.endpoints)
    login = {"username": address.sentinel_username, "password": address.sentinel_password}
    sentinels = tuple((endpoint, Dialer(kind, tls | login)) for endpoint in address.endpoints)
    return Target(dialer, service=address.service, sentinels=sentinels)


def _copy(kind: type, options: Mapping[str, Any], *also_not: str) -> Dialer:
    skipped = (*_NOT_COPIED, *also_not)
    return Dialer(kind, {k: v for k, v in options.items() if not k.startswith(skipped)})


def _from_pool(pool: Any, api: Any) -> Target:
    options = pool.connection_kwargs
    dialer = _copy(pool.connection_class, options)
    if not isinstance(pool, api.SentinelConnectionPool):
        tcp = Endpoint(options.get("host", "localhost"), int(options.get("port", 6379)))
        return Target(dialer, (Endpoint(options["path"]) if "path" in options else tcp,))
    if not pool.is_master:
        raise CacheUsageError("the Sentinel client points at replicas", "Use master_for().")
    secure = issubclass(pool.connection_class, api.SSLConnection)
    found = [_from_pool(each.connection_pool, api) for each in pool.sentinel_manager.sentinels]
    return Target(
        replace(dialer, connection_class=api.SSLConnection if secure else api.Connection),
        service=pool.service_name,
        sentinels=tuple((each.seeds[0], each.dialer) for each in found),
    )


def _from_cluster(client: Any, asynchronous: bool) -> Target:
    manager = client.nodes_manager
    source = client.get_default_node() or next(iter(manager.startup_nodes.values()))
    if not asynchronous:
        source = client.get_redis_connection(source).connection_pool
    dialer = _copy(source.connection_class, source.connection_kwargs, "redis_connect_func")
    seeds = tuple(Endpoint(node.host, int(node.port)) for node in manager.startup_nodes.values())
    return Target(dialer, seeds, remap=manager.address_remap)
