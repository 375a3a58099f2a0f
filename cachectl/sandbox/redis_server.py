"""One private Redis process."""

import signal
from collections.abc import Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cachectl.errors import CannotFinish
from cachectl.sandbox.binaries import redis_program
from cachectl.sandbox.certificates import SERVER_NAME, Certificates
from cachectl.sandbox.processes import HOST, Workspace, free_port, log_tail, wait_until


class RedisServer:
    """`directives` are lines of redis.conf. The server also listens on `socket_path`."""

    def __init__(
        self,
        workspace: Workspace,
        directives: Sequence[str] = (),
        *,
        password: str | None = None,
        certificates: Certificates | None = None,
        sentinel: bool = False,
    ) -> None:
        self._workspace = workspace
        self._flags = ["--sentinel"] if sentinel else []
        self.folder = workspace.folder("redis")
        self.socket_path = self.folder / "redis.sock"
        self.password = password
        self.certificates = certificates
        # Another process can take a free port before the server binds it.
        for attempts_left in (2, 1, 0):
            self.port = free_port()
            (self.folder / "redis.conf").write_text("\n".join([*self._base(), *directives, ""]))
            try:
                self.start()
                break
            except CannotFinish:
                if not attempts_left or "in use" not in log_tail(self.folder):
                    raise

    def _base(self) -> list[str]:
        lines = [f"bind {HOST}", f'unixsocket "{self.socket_path}"']
        if not self._flags:
            lines += ['save ""', "repl-diskless-sync-delay 0"]
        if self.password:
            lines += [f'{name} "{self.password}"' for name in ("requirepass", "masterauth")]
        if not self.certificates:
            return [*lines, f"port {self.port}"]
        return [
            *lines,
            "port 0",
            f"tls-port {self.port}",
            f'tls-cert-file "{self.certificates.cert}"',
            f'tls-key-file "{self.certificates.key}"',
            f'tls-ca-cert-file "{self.certificates.ca}"',
            "tls-auth-clients optional",
            "tls-replication yes",
            "tls-cluster yes",
        ]

    @property
    def url(self) -> str:
        login = f":{self.password}@" if self.password else ""
        scheme, host = ("rediss", SERVER_NAME) if self.certificates else ("redis", HOST)
        return f"{scheme}://{login}{host}:{self.port}/0"

    def client(self, **options: Any) -> redis.Redis:
        """A RESP2 client on the unix socket, which needs no certificate and never retries."""
        defaults = {"password": self.password, "protocol": 2, "retry": Retry(NoBackoff(), 0)}
        settings: dict[str, Any] = {"socket_timeout": 60, **defaults, **options}
        return redis.Redis(unix_socket_path=str(self.socket_path), **settings)

    def start(self) -> None:
        """Start, or start again after `kill`, on the same port and with any saved dump."""
        self.process = self._workspace.spawn(
            [redis_program(), self.folder / "redis.conf", *self._flags], self.folder
        )
        wait_until(self._answers, "Redis to start")

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            raise CannotFinish(f"the private Redis did not start: {log_tail(self.folder)}")
        try:
            with self.client() as client:
                client.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True
        except redis.ConnectionError:
            return False
        return True

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def freeze(self) -> None:
        """Accept connections and answer nothing, as a stalled machine would."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)
