"""One redis-py connection, blocking or asyncio, behind one awaitable interface."""

import asyncio
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeGuard

import hiredis
from redis import exceptions

from cachectl.client.transport.readiness import readiness_of, wait_until_ready
from cachectl.protocol.faults import Refusal

Command = tuple[bytes | str | int, ...]

_TIMEOUT_STEPS = 10
_PIECE_BYTES = 65_536
# redis-py takes the code off the replies that it has a class for.
_CODES: dict[type, str] = {
    exceptions.NoScriptError: "NOSCRIPT",
    exceptions.ReadOnlyError: "READONLY",
    exceptions.NoPermissionError: "NOPERM",
    exceptions.OutOfMemoryError: "OOM",
    exceptions.MovedError: "MOVED",
    exceptions.AskError: "ASK",
}


class RedisConnection(Protocol):
    refused: bool  # whether the last exchange had an error reply
    renew_at: float  # by `perf_counter`, when its login needs a new token

    async def open(self) -> None: ...

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One reply a command, in one round trip. An error reply is a `Refusal`, not raised."""

    async def send(self, commands: Sequence[Command]) -> None: ...

    async def receive(self, timeout_s: float) -> Any:
        """The next message of a subscription, or None."""

    def unread_check(self) -> Callable[[], object]:
        """A function that is true while a subscription has a message that is not yet dealt with.

        A message counts as dealt with when `receive` is called again.
        """

    def has_ended(self) -> bool:
        """For an idle connection: whether the server has closed it."""

    async def close(self) -> None: ...


def _pack(commands: Sequence[Any]) -> list[bytes]:
    """In pieces, because a socket's timeout covers the whole of one write."""
    packed = b"".join(map(hiredis.pack_command, commands))
    if len(packed) <= _PIECE_BYTES:
        return [packed]
    return [packed[at : at + _PIECE_BYTES] for at in range(0, len(packed), _PIECE_BYTES)]


def is_fault(error: BaseException) -> TypeGuard[Exception]:
    """False for what interrupts a call from outside, such as a job queue's time limit."""
    package = type(error).__module__.partition(".")[0]
    is_ours = package in sys.stdlib_module_names or package in ("cachectl", "hiredis")
    return isinstance(error, exceptions.RedisError | OSError) or (
        is_ours and isinstance(error, Exception)
    )


def refusal(error: Exception) -> Refusal:
    code = _CODES.get(type(error), "" if re.match("[A-Z]{3,} ", str(error)) else "ERR")
    return Refusal(f"{code} {error}".lstrip())


def _descriptor_of(socket: Any) -> int:
    """-1 for fakeredis's, which is no socket. `poll` skips that number."""
    return socket.fileno() if hasattr(socket, "family") else -1


class BlockingConnection:
    refused = False
    renew_at = math.inf
    _reading = True  # false only while a subscriber has dealt with all that it has read

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    async def open(self) -> None:
        self._connection.connect()

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        self._connection.send_packed_command(_pack(commands), check_health=False)
        replies, self.refused = [], False
        for _ in commands:
            try:
                replies.append(self._connection.read_response())
            except exceptions.ResponseError as error:
                replies.append(refusal(error))
                self.refused = True
        return replies

    async def send(self, commands: Sequence[Command]) -> None:
        self._connection.send_packed_command(_pack(commands), check_health=False)

    async def receive(self, timeout_s: float) -> Any:
        connection = self._connection
        if self._reading and connection.can_read(0):
            return connection.read_response()
        self._reading = False
        # `can_read` may take data off the socket, where `unread_check` would not see it.
        descriptor = _descriptor_of(connection._sock)
        if descriptor < 0:
            self._reading = connection.can_read(timeout_s)
        else:
            self._reading = wait_until_ready(descriptor, timeout_s)
        return connection.read_response() if self._reading and connection.can_read(0) else None

    def unread_check(self) -> Callable[[], object]:
        connection = self._connection
        descriptor = _descriptor_of(connection._sock)
        is_ready = readiness_of(descriptor) if descriptor >= 0 else partial(connection.can_read, 0)
        self._reading = connection.can_read(0)
        # In this order, since `_reading` is set before the socket is emptied.
        return lambda: is_ready() or self._reading

    def has_ended(self) -> bool:
        try:
            return bool(self._connection.can_read(0))
        except exceptions.RedisError:
            return True

    async def close(self) -> None:
        self._connection.disconnect()


class AsyncConnection:
    """Keeps the time itself, since redis-py takes a blocked event loop for a silent server.

    Time runs in steps, so a stall of the loop uses up only one. A busy connection keeps one timer
    going rather than setting one for each exchange.
    """

    refused = False
    renew_at = math.inf

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._reply_timeout_s = connection.socket_timeout
        self._timeout_s = connection.socket_connect_timeout
        connection.socket_timeout = connection.socket_connect_timeout = None
        self._limit: asyncio.Timeout | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_steps = 0

    async def open(self) -> None:
        self._set_timer()
        async with asyncio.timeout(None) as self._limit:
            await self._connection.connect()
        self._limit, self._timeout_s = None, self._reply_timeout_s

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        replies: list[Any] = []
        self._quiet_steps, self.refused = 0, False
        if self._timer is None:
            self._set_timer()
        try:
            async with asyncio.timeout(None) as self._limit:
                await self._connection.send_packed_command(_pack(commands), check_health=False)
                for _ in commands:
                    try:
                        replies.append(await self._connection.read_response())
                    except exceptions.ResponseError as error:
                        replies.append(refusal(error))
                        self.refused = True
                    self._quiet_steps = 0
        finally:
            self._limit = None
        return replies

    def _set_timer(self) -> None:
        step_s = self._timeout_s / _TIMEOUT_STEPS
        self._timer = asyncio.get_running_loop().call_later(step_s, self._step)

    def _step(self) -> None:
        self._timer = None
        if self._limit is not None:
            self._quiet_steps += 1
            if self._quiet_steps < _TIMEOUT_STEPS:
                self._set_timer()
            else:
                self._limit.reschedule(0)

    async def send(self, commands: Sequence[Command]) -> None:
        async with asyncio.timeout(self._timeout_s):
            await self._connection.send_packed_command(_pack(commands), check_health=False)

    async def receive(self, timeout_s: float) -> Any:
        return await self._connection.read_response(timeout=timeout_s)

    def unread_check(self) -> Callable[[], object]:
        """The loop moves data from the socket to a buffer, and wakes the subscriber later."""
        if fake := getattr(self._connection._reader, "_socket", None):  # fakeredis's
            return fake.responses.qsize  # type: ignore[no-any-return]
        transport = getattr(self._connection._writer, "transport", None)
        is_ready = readiness_of(_descriptor_of(transport and transport.get_extra_info("socket")))
        buffer = getattr(self._connection._reader, "_buffer", b"")
        return lambda: is_ready() or buffer

    def has_ended(self) -> bool:
        return bool(self._connection._reader.at_eof())

    async def close(self) -> None:
        self._limit = None
        await self._connection.disconnect(nowait=True)
