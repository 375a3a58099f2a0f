"""What every worker process does: it obeys its coordinator, and ends with it."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Awaitable, Callable

from cachectl.errors import CachectlError, UsageError
from cachectl.stampede.messages import Channel, Failure


def work(obey: Callable[[Channel], Awaitable[None]]) -> None:
    async def serve() -> None:
        sock = socket.socket(fileno=int(sys.argv[1]))
        channel = Channel(*await asyncio.open_connection(sock=sock))
        try:
            await obey(channel)
        except CachectlError as error:
            channel.send(Failure(str(error), users_fault=isinstance(error, UsageError)))
        except Exception as error:
            channel.send(Failure(f"{type(error).__name__}: {error}"))
        await asyncio.Future()

    threading.Thread(target=_die_with_the_coordinator, args=[os.dup(0)], daemon=True).start()
    asyncio.run(serve())


def _die_with_the_coordinator(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)
