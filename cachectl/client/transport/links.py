"""One redis-py connection, blocking or asyncio, behind one awaitable interface."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

import hiredis
from redis.exceptions import ResponseError

Command = tuple[bytes | str | int, ...]


class Link(Protocol):
    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        """One reply a command, in one round trip. An error reply is returned, not raised."""

    async def send(self, commands: Sequence[Command]) -> None: ...

    async def receive(self, timeout_s: float) -> Any:
        """The next message of a subscription, or None."""

    async def close(self) -> None: ...


def _pack(commands: Sequence[Any]) -> list[bytes]:
    return [b"".join(map(hiredis.pack_command, commands))]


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
    """Keeps the time itself: redis-py's own timeout costs a task for each write."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self._timeout_s = connection.socket_timeout
        connection.socket_timeout = None

    async def exchange(self, commands: Sequence[Command]) -> list[Any]:
        replies: list[Any] = []
        async with asyncio.timeout(self._timeout_s) as limit:
            await self._connection.send_packed_command(_pack(commands), check_health=False)
            for _ in commands:
                try:
                    replies.append(await self._connection.read_response())
                except ResponseError as error:
                    replies.append(error)
                if not len(replies) % 64:  # a long batch that is moving has not timed out
                    limit.reschedule(asyncio.get_running_loop().time() + self._timeout_s)
        return replies

    async def send(self, commands: Sequence[Command]) -> None:
        async with asyncio.timeout(self._timeout_s):
            await self._connection.send_packed_command(_pack(commands), check_health=False)

    async def receive(self, timeout_s: float) -> Any:
        return await self._connection.read_response(timeout=timeout_s)

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
