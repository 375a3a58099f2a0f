"""The worker processes, as the coordinator sees them."""

import asyncio
import socket
import subprocess
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from cachectl.errors import CachectlError, CannotFinish, UsageError
from cachectl.servers.children import spawn_child
from cachectl.stampede.messages import Channel, Failure, OriginCall

_ANSWER_WITHIN_S = 60


class WorkerPool:
    def __init__(self) -> None:
        self.on_call: Callable[[OriginCall, Channel], None] = lambda *_: None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._answers: asyncio.Queue[Any] = asyncio.Queue()

    async def hire(self, module: str, *arguments: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = spawn_child(module, theirs, *arguments, quiet=True)
        self._processes.append(process)
        self._channels.append(channel := Channel(*await asyncio.open_connection(sock=ours)))
        self._listeners.append(asyncio.create_task(self._listen(channel, process)))

    async def _listen(self, channel: Channel, process: subprocess.Popen[bytes]) -> None:
        try:
            while True:
                message = await channel.receive()
                if isinstance(message, OriginCall):
                    self.on_call(message, channel)
                elif isinstance(message, Failure) and message.users_fault:
                    self.fail(UsageError(message.message))
                elif isinstance(message, Failure):
                    self.fail(CannotFinish(f"a worker failed: {message.message}"))
                else:
                    self._answers.put_nowait(message)
        except (EOFError, ConnectionError):
            await asyncio.sleep(0.1)
            code = process.poll()
            how = f"by signal {-code}" if code and code < 0 else f"with exit code {code}"
            self.fail(CannotFinish(f"a worker process ended {how}, so there is no result"))

    def fail(self, error: CachectlError) -> None:
        """Ends the wait for answers."""
        self._answers.put_nowait(error)

    async def order(self, messages: Sequence[object], more_s: float = 0) -> list[Any]:
        """Send one message to each of the first workers, and wait for their answers."""
        for channel, message in zip(self._channels, messages, strict=False):
            channel.send(message)
        return await self.answers(len(messages), more_s)

    async def answers(self, count: int, more_s: float = 0) -> list[Any]:
        answers: list[Any] = []
        try:
            async with asyncio.timeout(_ANSWER_WITHIN_S + more_s):
                while len(answers) < count:
                    answers.append(await self._answers.get())
                    if isinstance(answers[-1], CachectlError):
                        raise answers[-1]
        except TimeoutError:
            raise CannotFinish(f"a worker did not answer within {_ANSWER_WITHIN_S} s") from None
        return answers

    def dismiss(self) -> None:
        for listener, channel in zip(self._listeners, self._channels, strict=True):
            listener.cancel()
            channel.close()
        while self._processes:
            (process := self._processes.pop()).kill()
            process.communicate()


@asynccontextmanager
async def hired(processes: int, module: str, *arguments: str) -> AsyncIterator[WorkerPool]:
    workers = WorkerPool()
    try:
        for _ in range(processes):
            await workers.hire(module, *arguments)
        yield workers
    finally:
        workers.dismiss()
