"""One redis-py connection, blocking or asyncio, behind one awaitable interface."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

import hiredis
from redis.exceptions import ResponseError

Command = tuple[bytes | str | int, ...]

_TIMEOUT_STEPS = 5
_PIECE_BYTES = 65_536


class Link(Protocol):
    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One reply a command, in one round trip. An error reply is returned, not raised."""

    async def send(self, commands: Sequence[Command]) -> None: ...

    async def receive(self, timeout_s: float) -> Any:
        """The next message of a subscription, or None."""

    async def close(self) -> None: ...


def _pack(commands: Sequence[Any]) -> list[bytes]:
    """In pieces, because a socket's timeout covers the whole of one write."""
    packed = b"".join(map(hiredis.pack_command, commands))
    if len(packed) <= _PIECE_BYTES:
        return [packed]
    return [packed[at : at + _PIECE_BYTES] for at in range(0, len(packed), _PIECE_BYTES)]


class BlockingLink:
    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._connected = False

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        if not self._connected:
            self._connection.connect()  # left to the first write, fakeredis could not subscribe
            self._connected = True
        self._connection.send_packed_command(_pack(commands), check_health=False)
        replies = []
        for _ in commands:
            try:
                replies.append(self._connection.read_response())
            except ResponseError as error:
                replies.append(error)
        return replies

    async def send(self, commands: Sequence[Command]) -> None:
        self._connection.send_packed_command(_pack(commands), check_health=False)

    async def receive(self, timeout_s: float) -> Any:
        return self._connection.read_response() if self._connection.can_read(timeout_s) else None

    async def close(self) -> None:
        self._connection.disconnect()


class AsyncLink:
    """Keeps the time itself, since redis-py takes a blocked event loop for a silent server."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._timeout_s = connection.socket_timeout
        connection.socket_timeout = connection.socket_connect_timeout = None

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        replies: list[Any] = []
        loop, step_s = asyncio.get_running_loop(), self._timeout_s / _TIMEOUT_STEPS
        timer: asyncio.TimerHandle

        def watch(steps_left: int, seen: int) -> None:
            """Time runs in steps, so a stall of the loop uses up only one."""
            nonlocal timer
            if len(replies) > seen:  # a long batch that is moving has not timed out
                steps_left = _TIMEOUT_STEPS
            if steps_left > 1:
                timer = loop.call_later(step_s, watch, steps_left - 1, len(replies))
            else:
                limit.reschedule(loop.time())

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(step_s, watch, _TIMEOUT_STEPS, 0)
            try:
                await self._connection.send_packed_command(_pack(commands), check_health=False)
                for _ in commands:
                    try:
                        replies.append(await self._connection.read_response())
                    except ResponseError as error:
                        replies.append(error)
            finally:
                timer.cancel()
        return replies

    async def send(self, commands: Sequence[Command]) -> None:
        async with asyncio.timeout(self._timeout_s):
            await self._connection.send_packed_command(_pack(commands), check_health=False)

    async def receive(self, timeout_s: float) -> Any:
        return await self._connection.read_response(timeout=timeout_s)

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
