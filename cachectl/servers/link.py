"""One RESP2 connection that never retries or reconnects, and says plainly why it failed.

redis-py is not used here: it cannot set a TLS server name, it hides reconnections, and parsing
a pipeline as one array is several times faster.
"""

import socket
import ssl
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import hiredis

from cachectl.errors import CannotFinish, UsageError
from cachectl.servers.address import Endpoint, RedisAddress, Tls

CLIENT_NAME = "cachectl"
Argument = str | bytes | int | float
_PENDING = object()


class LinkError(CannotFinish):
    """The server could not be reached, or the connection was lost."""


class Refusal(Exception):
    """An error reply. Pipelines return it as a value."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]

    def reason(self, command: str) -> str:
        """Why `command`, such as "MEMORY USAGE", cannot be used, naming the grant if one helps."""
        if self.code == "NOPERM":
            return f"the ACL denies {command} (grant +{command.lower().replace(' ', '|')})"
        if "unknown" in str(self).lower():
            return f"the server has no {command}"
        return f"the server refused {command}: {self}"


def pack(*command: Argument) -> bytes:
    packed: bytes = hiredis.pack_command(command)  # type: ignore[arg-type]
    return packed


class Link:
    def __init__(self, endpoint: Endpoint, address: RedisAddress, timeout_s: float) -> None:
        self.endpoint = endpoint
        self._address = address
        self._timeout_s = timeout_s
        self._reader = hiredis.Reader(replyError=Refusal, notEnoughData=_PENDING)
        self._answered = False
        self.socket = self._connect()
        try:
            self._log_in()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.socket.close()

    def call(self, *command: Argument) -> Any:
        two_words = command[0] in ("ACL", "CLIENT", "CLUSTER", "CONFIG", "SCRIPT")
        return self.expect(" ".join(map(str, command[: 1 + two_words])), self.attempt(*command))

    def expect(self, command: str, reply: Any) -> Any:
        """The reply to a command that the work cannot do without."""
        if isinstance(reply, Refusal):
            raise CannotFinish(f"{self.endpoint}: {reply.reason(command)}")
        return reply

    def attempt(self, *command: Argument) -> Any:
        """The reply, which is a `Refusal` if the server answered with an error."""
        return self.pipeline([command])[0]

    def pipeline(self, commands: Iterable[tuple[Argument, ...]]) -> list[Any]:
        packed = [pack(*command) for command in commands]
        self.send(b"".join(packed))
        return self.read(len(packed))

    def send(self, payload: bytes) -> None:
        try:
            self.socket.sendall(payload)
        except OSError as error:
            raise self._explain(error) from error

    def read(self, count: int) -> list[Any]:
        # Replies that follow an array header are parsed in one call, in C. Whatever the reader
        # holds belongs to the next replies, so they may be sent for early but not half read.
        replies: list[Any] = []
        reader = self._reader
        try:
            while len(replies) < count and reader.has_data():
                replies.append(self._next_reply())
            if len(replies) < count:
                reader.feed(b"*%d\r\n" % (count - len(replies)))
                replies += self._next_reply()
        except (OSError, hiredis.ProtocolError) as error:
            raise self._explain(error) from error
        self._answered = True
        return replies

    def read_line(self) -> bytes:
        """One line and not a byte more, for a caller that reads the socket itself from there."""
        line = b""
        try:
            while not line.endswith(b"\r\n"):
                line += self._receive(1)
        except OSError as error:
            raise self._explain(error) from error
        return line[:-2]

    def _receive(self, most_bytes: int) -> bytes:
        data = self.socket.recv(most_bytes)
        if not data:
            raise ConnectionResetError(0, "the server closed it")
        return data

    def _next_reply(self) -> Any:
        while (reply := self._reader.gets()) is _PENDING:
            self._reader.feed(self._receive(1 << 17))
        return reply

    def _connect(self) -> socket.socket:
        tls = self._address.tls
        context = _tls_context(tls) if tls else None
        host, port = self.endpoint.host, self.endpoint.port
        try:
            if port:
                connection = socket.create_connection((host, port), self._timeout_s)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            else:
                connection = socket.socket(socket.AF_UNIX)
                connection.settimeout(self._timeout_s)
                connection.connect(host)
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or error
            raise LinkError(
                f"cannot connect to Redis at {self.endpoint}: {str(why).lower()}",
                "Check the address (-u URL or REDIS_URL), and that the server is running.",
            ) from error
        if not (tls and context):
            return connection
        try:
            return context.wrap_socket(connection, server_hostname=tls.sni or host)
        except (OSError, ValueError) as error:
            raise self._explain(error) from error

    def _log_in(self) -> None:
        address = self._address
        if address.username or address.password:
            user = [address.username] if address.username else []
            reply = self.attempt("AUTH", *user, address.password or "")
            # A reply can quote its command, so it is not shown.
            if isinstance(reply, Refusal) and "without any password" not in str(reply):
                self._check_accepted(reply)
                raise LinkError(
                    f"{self.endpoint} rejected the user name or password",
                    "Check -a, REDISCLI_AUTH and the URL, where a password follows a colon.",
                )
        self._check_accepted(self.attempt("CLIENT", "SETNAME", CLIENT_NAME))
        if address.db and isinstance(reply := self.attempt("SELECT", address.db), Refusal):
            raise UsageError(
                f"cannot use database {address.db} on {self.endpoint}: {reply.reason('SELECT')}"
            )

    def _check_accepted(self, reply: object) -> None:
        if not isinstance(reply, Refusal):
            return
        if reply.code == "NOAUTH":
            raise LinkError(
                f"{self.endpoint} needs a password", "Give it in REDISCLI_AUTH or in the URL."
            )
        if reply.code in ("DENIED", "BUSY") or "max number of clients" in str(reply):
            raise LinkError(f"{self.endpoint} turned the connection away: {str(reply)[:160]}")

    def _explain(self, error: Exception) -> LinkError:
        where, tls = self.endpoint, self._address.tls
        if isinstance(error, ssl.SSLCertVerificationError):
            wrong_name = "mismatch" in error.verify_message
            return LinkError(
                f"cannot verify the certificate of {where}: {error.verify_message}",
                "Give the name that is on the certificate with --sni NAME."
                if wrong_name
                else "Give the authority that signed it with --cacert FILE.",
            )
        if isinstance(error, TimeoutError):
            hint = "The server is frozen or overloaded; --timeout waits longer."
            if tls and not self._answered:
                hint += " Or this port does not use TLS."
            return LinkError(f"{where} did not answer within {self._timeout_s:g} s", hint)
        if isinstance(error, hiredis.ProtocolError):
            return LinkError(f"{where} does not speak the Redis protocol", "Check the port.")
        why = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
        why = str(why).lower().replace("_", " ")
        if self._answered:
            return LinkError(f"lost the connection to {where}: {why}")
        return LinkError(
            f"{where} ended the connection before answering: {why}",
            "The server may want a client certificate (--cert, --key), or not use TLS."
            if tls
            else "If this port uses TLS, add --tls or use a rediss:// URL.",
        )


@cache
def _tls_context(tls: Tls) -> ssl.SSLContext:
    for option, path in (("--cacert", tls.cacert), ("--cert", tls.cert), ("--key", tls.key)):
        if path and not Path(path).is_file():
            raise UsageError(f"{option}: there is no file {path}")
    if tls.key and not tls.cert:
        raise UsageError("--key needs --cert")
    try:
        context = ssl.create_default_context(cafile=tls.cacert)
    except OSError as error:
        raise UsageError(f"--cacert: {tls.cacert} is not a readable PEM certificate") from error
    if tls.insecure:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if tls.cert:
        try:
            context.load_cert_chain(tls.cert, tls.key)
        except OSError as error:
            raise UsageError("--cert and --key are not a PEM certificate and its key") from error
    return context
