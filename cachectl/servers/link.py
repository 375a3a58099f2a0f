"""One RESP2 connection that never retries or reconnects, and says plainly why it failed.

redis-py is not used here: it cannot set a TLS server name, it hides reconnections, and parsing
a pipeline as one array is several times faster.
"""

import socket
import ssl
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import hiredis

from cachectl.errors import CannotFinish, UsageError
from cachectl.protocol import connecting, faults
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.faults import ConnectionFault, Refusal

CLIENT_NAME = "cachectl"
Argument = str | bytes | int | float
Command = tuple[Argument, ...]
_PENDING = object()


class Redirector(Protocol):
    def follow(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]: ...

    def close(self) -> None: ...


def pack(*command: Argument) -> bytes:
    packed: bytes = hiredis.pack_command(command)  # type: ignore[arg-type]
    return packed


def _forget_tls_errors() -> None:
    """Python can leave a reset in OpenSSL's error queue, and raise it on another connection."""
    # Starting a session empties the queue.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="unused")


class Link:
    def __init__(self, endpoint: Endpoint, address: RedisAddress, timeout_s: float) -> None:
        self.endpoint = endpoint
        self._address = address
        self._timeout_s = timeout_s
        self._reader = hiredis.Reader(replyError=Refusal, notEnoughData=_PENDING)
        self._answered = False
        self.redirects: Redirector | None = None  # on a cluster. `send` and `read` bypass it
        self.socket = self._connect()
        try:
            self._log_in(address)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.socket.close()
        if self.redirects:
            self.redirects.close()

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

    def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        sent = list(commands)
        self.send(b"".join([pack(*command) for command in sent]))
        return self.replies_to(sent)

    def replies_to(self, sent: Sequence[Command]) -> list[Any]:
        """From whichever node a cluster sends each command on to."""
        replies = self.read(len(sent))
        return self.redirects.follow(sent, replies) if self.redirects else replies

    def replies_to_packed(self, payload: bytes, count: int) -> list[Any]:
        """The same for commands that were sent as bytes, which only a refusal unpacks."""
        replies = self.read(count)
        if self.redirects and Refusal in map(type, replies):
            reader = hiredis.Reader()
            reader.feed(b"*%d\r\n%b" % (count, payload))
            return self.redirects.follow(list(map(tuple, reader.gets())), replies)
        return replies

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
        address, host, port = self._address, self.endpoint.host, self.endpoint.port
        context = address.tls and connecting.tls_context(address.tls)
        try:
            if port:
                patience_s = address.connect_timeout_s or self._timeout_s
                connection = socket.create_connection((host, port), patience_s)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, address.keepalive)
                connection.settimeout(self._timeout_s)
            else:
                connection = socket.socket(socket.AF_UNIX)
                connection.settimeout(self._timeout_s)
                connection.connect(host)
            if address.tls and context:
                return context.wrap_socket(connection, server_hostname=address.tls.sni or host)
        except (OSError, ValueError) as error:
            raise self._explain(error) from error
        return connection

    def _log_in(self, address: RedisAddress) -> None:
        login = [*filter(None, [address.username]), address.password or ""]
        greeting = [("AUTH", *login)] * any(login)
        greeting.append(("CLIENT", "SETNAME", address.client_name or CLIENT_NAME))
        for command in greeting:
            if isinstance(reply := self.attempt(*command), Refusal):
                if other := connecting.after_refusal(address, str(reply)):
                    return self._log_in(other)
                refused = "WRONGPASS" * (command[0] == "AUTH")
                turned = (faults.turned_away(text, self.endpoint) for text in (str(reply), refused))
                if fault := next(filter(None, turned), None):
                    raise fault
        if address.db and isinstance(reply := self.attempt("SELECT", address.db), Refusal):
            raise UsageError(
                f"cannot use database {address.db} on {self.endpoint}: {reply.reason('SELECT')}"
            )
        return None

    def _explain(self, error: Exception) -> ConnectionFault:
        where = self.endpoint
        if self._address.tls and isinstance(error, ConnectionError):
            _forget_tls_errors()
        if isinstance(error, hiredis.ProtocolError):
            return ConnectionFault(f"{where} does not speak the Redis protocol", "Check the port.")
        return faults.explain(error, where, self._address, self._timeout_s, self._answered)
