"""TLS connections that expect a name other than their host's, which redis-py has no option for."""

from collections.abc import Mapping
from typing import Any

import redis
import redis.asyncio


class NamedConnection(redis.SSLConnection):
    def __init__(self, server_name: str, **options: Any) -> None:
        super().__init__(**options)
        self._server_name = server_name

    def _wrap_socket_with_ssl(self, sock: Any) -> Any:
        host, self.host = self.host, self._server_name
        try:
            return super()._wrap_socket_with_ssl(sock)  # type: ignore[no-untyped-call]
        finally:
            self.host = host


class AsyncNamedConnection(redis.asyncio.SSLConnection):
    def __init__(self, server_name: str, **options: Any) -> None:
        super().__init__(**options)
        self._server_name = server_name

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "server_hostname": self._server_name}
