"""Opens redis-py connections by the rules in `protocol`, and says plainly why one failed."""

import contextlib
import inspect
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import redis
import redis.asyncio

from cachectl.client.transport.connections import (
    AsyncConnection,
    BlockingConnection,
    RedisConnection,
    is_fault,
    refusal,
)
from cachectl.client.transport.logins import token_from
from cachectl.errors import UsageError
from cachectl.protocol import connecting, faults, tokens
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.faults import ConnectionFault, LoginFault, SetupFault

# Leaves out CLIENT SETINFO, which older servers count as an error.
_NO_SETINFO = dict.fromkeys(
    ["driver_info"]
    if "driver_info" in inspect.signature(redis.Redis).parameters
    else ["lib_name", "lib_version"]
)


class _Tls(redis.Connection):
    """redis-py's own cannot expect a name other than its host's."""

    tls: tuple[ssl.SSLContext, str]

    def _connect(self) -> Any:
        with super()._connect() as plain:  # type: ignore[no-untyped-call]
            return self.tls[0].wrap_socket(plain, server_hostname=self.tls[1])


class _AsyncTls(redis.asyncio.Connection):
    tls: tuple[ssl.SSLContext, str]

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {
            **super()._connection_arguments(),
            "ssl": self.tls[0],
            "server_hostname": self.tls[1],
        }


@dataclass
class Dialer:
    """With `copied`, an application's client lends its connection class and options."""

    address: RedisAddress
    asynchronous: bool
    copied: tuple[type, Mapping[str, Any]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._accepted = self.address  # the login that last worked

    async def dial(self, endpoint: Endpoint, timeout_s: float) -> RedisConnection:
        address: RedisAddress | None = self._accepted
        while address:
            password = await self._password(address, endpoint)
            connection = self._build(address, password, endpoint, timeout_s)
            if password and callable(address.password):
                connection.renew_at = perf_counter() + tokens.renew_after_s(password)
            try:
                await connection.open()
                if address.spare_login:  # only a command shows whether it wants a password
                    await connection.exchange([(b"PING",)])
            except BaseException as error:
                await connection.close()
                if not is_fault(error):
                    raise
                fault = self.explain(error, endpoint, timeout_s, answered=False)
                address = None if self.copied else connecting.after_refusal(address, str(error))
            else:
                self._accepted = address
                return connection
        raise fault

    async def _password(self, address: RedisAddress, endpoint: Endpoint) -> str | None:
        if not callable(address.password):
            return address.password
        return await token_from(address.password, endpoint, asynchronous=self.asynchronous)

    async def log_in_again(self, connection: RedisConnection, endpoint: Endpoint) -> None:
        """If that fails the old login may still hold. When it ends, the next dial says why."""
        connection.renew_at, address = perf_counter() + tokens.RETRY_S, self._accepted
        with contextlib.suppress(LoginFault, redis.AuthenticationError):
            if token := await self._password(address, endpoint):
                await connection.exchange([(b"AUTH", *filter(None, [address.username]), token)])
                if not connection.refused:
                    connection.renew_at = perf_counter() + tokens.renew_after_s(token)

    def explain(
        self, error: Exception, where: Endpoint, timeout_s: float, *, answered: bool
    ) -> ConnectionFault:
        if fault := faults.turned_away(str(error), where):
            self._accepted = self.address
            return fault
        if isinstance(error, redis.AuthenticationError | redis.ResponseError):
            why = refusal(error).barred("SELECT") or "it refused the login or the database number"
            return SetupFault(f"cannot use {where}: {why}")
        if isinstance(error, redis.BusyLoadingError):
            return ConnectionFault(f"{where} is still loading its data")
        cause: BaseException | None = error
        while cause and not isinstance(cause, OSError):  # redis-py keeps only its text
            cause = cause.__context__
        cause = cause or ConnectionResetError(0, "the server closed it")
        return faults.explain(cause, where, self.address, timeout_s, answered)

    def _build(
        self, address: RedisAddress, password: str | None, endpoint: Endpoint, timeout_s: float
    ) -> RedisConnection:
        api: Any = redis.asyncio if self.asynchronous else redis
        login = {
            "username": address.username,
            "password": password,
            "client_name": address.client_name,
        }
        kind, options = api.UnixDomainSocketConnection, {**login, "db": address.db}
        place: dict[str, Any] = {"path": endpoint.host}
        if endpoint.port:
            kind = (_AsyncTls if self.asynchronous else _Tls) if address.tls else api.Connection
            route = address.route(endpoint)
            place = {"host": route.host, "port": route.port}
            place["socket_keepalive"] = address.keepalive
        ours = {
            "socket_timeout": timeout_s,
            "socket_connect_timeout": address.connect_timeout_s or timeout_s,
            "protocol": 2,
            "decode_responses": False,
            "health_check_interval": 0,
        }
        kind, chosen = self.copied or (kind, options)
        connection = kind(**{**chosen, **place, **ours, **_NO_SETINFO})
        if address.tls:
            try:
                context = connecting.tls_context(address.tls)
            except UsageError as error:
                raise SetupFault(str(error)) from None
            connection.tls = context, address.tls.sni or endpoint.host
        return (AsyncConnection if self.asynchronous else BlockingConnection)(connection)
