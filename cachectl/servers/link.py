"""One RESP2 connection that never retries, and says plainly why it failed.

redis-py is not used here: it cannot set a TLS server name, it hides reconnections, and parsing
a pipeline as one array is several times faster.
"""

import contextlib
import math
import socket
import ssl
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import hiredis

from cachectl.errors import CannotFinish, UsageError
from cachectl.protocol import connecting, faults, tokens
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.faults import ConnectionFault, HungUp, LoginFault, Refusal, SetupFault
from cachectl.protocol.providers import Provider

CLIENT_NAME = "cachectl"
Argument = str | bytes | int | float
Command = tuple[Argument, ...]
_PENDING = object()
_NEARBY_S = 1.5  # to connect to an announced address that a tunnel may not lead to
_LASTING = (("CLIENT", "NO-TOUCH"), ("READONLY",))  # these change the connection itself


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


def _reader_for(provider: Provider | None) -> hiredis.Reader:
    refusal = partial(_refusal_by, provider) if provider else Refusal
    return hiredis.Reader(replyError=refusal, notEnoughData=_PENDING)


def _refusal_by(provider: Provider, text: str) -> Refusal:
    refusal = Refusal(text)
    refusal.provider = provider
    return refusal


class Link:
    def __init__(self, endpoint: Endpoint, address: RedisAddress, timeout_s: float) -> None:
        self.endpoint = endpoint
        self._address = address
        self._timeout_s = timeout_s
        self.redirects: Redirector | None = None  # on a cluster. `send` and `read` bypass it
        self._lasting: list[Command] = []
        self._has_subscribed = False
        self._open()

    def _open(self) -> None:
        self._reader = _reader_for(self._address.provider)
        self._answered = False
        self._renew_at = self._lapses_at = math.inf
        self.socket = self._connect()
        try:
            self._log_in(self._address)
        except BaseException:
            self.socket.close()
            raise

    def word_refusals_for(self, provider: Provider) -> None:
        self._address = replace(self._address, provider_id=provider.id)
        self._reader = _reader_for(provider)

    @property
    def login_is_due(self) -> bool:
        """A subscriber can send no AUTH, so its owner must replace it."""
        return time.monotonic() >= self._renew_at

    def renew_login(self) -> None:
        """If its token is getting old. `pipeline` does this; before `send`, the caller does."""
        if not self.login_is_due or self._has_subscribed:
            return
        if time.monotonic() >= self._lapses_at:  # it lay idle, and the server may have ended it
            self.socket.close()
            self._open()
            self.pipeline(self._lasting)
            return
        # If this fails the old login may still hold. When it ends, the next connection says why.
        self.put_off_login()
        with contextlib.suppress(LoginFault):
            self._authenticate(self._address)

    def put_off_login(self) -> None:
        self._renew_at, self._lapses_at = time.monotonic() + tokens.RETRY_S, math.inf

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
            hint = faults.BEHIND_A_PROXY if reply.is_unknown_command and not reply.provider else ""
            raise CannotFinish(f"{self.endpoint}: {reply.reason(command)}", hint)
        return reply

    def attempt(self, *command: Argument) -> Any:
        """The reply, which is a `Refusal` if the server answered with an error."""
        reply = self.pipeline([command])[0]
        if command[:2] in _LASTING and command not in self._lasting:
            self._lasting.append(command)
        self._has_subscribed |= command[0] == "SUBSCRIBE"
        return reply

    def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        sent = list(commands)
        self.renew_login()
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
        address, route = self._address, self._address.route(self.endpoint)
        host, port = route.host, route.port
        context = address.tls and connecting.tls_context(address.tls)
        try:
            if port:
                patience_s = address.connect_timeout_s or self._timeout_s
                if connecting.may_lie_beyond_a_tunnel(address, self.endpoint):
                    patience_s = address.connect_timeout_s or min(patience_s, _NEARBY_S)
                connection = socket.create_connection((host, port), patience_s)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, address.keepalive)
                connection.settimeout(self._timeout_s)
            else:
                connection = socket.socket(socket.AF_UNIX)
                connection.settimeout(self._timeout_s)
                connection.connect(host)
            if address.tls and context:
                name = address.tls.sni or self.endpoint.host
                return context.wrap_socket(connection, server_hostname=name)
        except (OSError, ValueError) as error:
            raise self._explain(error) from error
        return connection

    def _log_in(self, address: RedisAddress) -> None:
        wrong_password = self._authenticate(address)
        if refusal := wrong_password or self._give_name(address):
            if other := connecting.after_refusal(address, str(refusal)):
                return self._log_in(other)
            fault = faults.turned_away(str(refusal), self.endpoint)
            if wrong_password and not fault:
                fault = faults.turned_away("WRONGPASS", self.endpoint)
            if fault:
                raise fault
        self._address = address
        if address.db and isinstance(reply := self.attempt("SELECT", address.db), Refusal):
            raise UsageError(
                f"cannot use database {address.db} on {self.endpoint}: {reply.reason('SELECT')}"
            )
        return None

    def _authenticate(self, address: RedisAddress) -> Refusal | None:
        password = address.password or ""
        if not (address.username or password):
            return None
        try:
            token = password if isinstance(password, str) else tokens.checked(password())
        except tokens.NoToken as error:
            raise LoginFault(f"cannot log in to {self.endpoint}: {error}") from None
        reply = self.attempt("AUTH", *filter(None, [address.username]), token)
        if isinstance(reply, Refusal):
            return Refusal(str(reply).replace(token, "***") if len(token) > 20 else str(reply))
        if callable(password):
            now, wait_s = time.monotonic(), tokens.renew_after_s(token)
            self._renew_at, self._lapses_at = now + wait_s, now + 2 * wait_s
        return None

    def _give_name(self, address: RedisAddress) -> Refusal | None:
        naming = "CLIENT", "SETNAME", address.client_name or CLIENT_NAME
        try:
            reply = self.attempt(*naming)
        except HungUp:
            if self._hangs_up_only_on(naming, address):
                raise SetupFault(
                    f"{self.endpoint} answers PING, and closes the connection on a command that "
                    "has no key, as twemproxy does",
                    faults.BEHIND_A_PROXY,
                ) from None
            raise
        return reply if isinstance(reply, Refusal) else None

    def _hangs_up_only_on(self, command: Command, address: RedisAddress) -> bool:
        self.socket.close()
        self._reader, answers = _reader_for(None), False
        with contextlib.suppress(ConnectionFault):
            self.socket = self._connect()
            self._authenticate(address)
            answers = self.attempt("PING") == b"PONG"
            self.attempt(*command)
            return False
        return answers

    def _explain(self, error: Exception) -> ConnectionFault:
        where = self.endpoint
        if self._address.tls and isinstance(error, ConnectionError):
            _forget_tls_errors()
        if isinstance(error, hiredis.ProtocolError):
            return ConnectionFault(f"{where} does not speak the Redis protocol", "Check the port.")
        return faults.explain(error, where, self._address, self._timeout_s, self._answered)
