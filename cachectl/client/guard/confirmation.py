"""Waits until a filter's follower has applied all that was committed before a given moment."""

from time import perf_counter

from cachectl.client.runtime import Runtime
from cachectl.client.transport.router import Router
from cachectl.protocol.filters.layout import FilterKeys

_PATIENCE_S = 0.1
_POLL_S = 0.002
_REST_S = 1  # after a follower did not answer, so that its silence slows few reads


class Confirmation:
    """Of one filter. One caller asks at a time, and its answer serves those that wait."""

    def __init__(self, keys: FilterKeys, channel: bytes, router: Router, runtime: Runtime) -> None:
        self._key, self._channel = keys.confirmed, channel
        self._router, self._runtime = router, runtime
        self._turn = runtime.slots(1)
        self._known = 0, 0.0  # the confirmed moment, and when that was read
        self._rest_until = 0.0

    async def after(self, moment_ms: int, began: float) -> bool:
        """`moment_ms` is on the server's clock, and is no earlier than `began` on ours."""
        deadline = perf_counter() + _PATIENCE_S
        while (now := perf_counter()) >= self._rest_until:
            # Both clocks, since a new primary's can be behind the old one's.
            if self._known[0] > moment_ms and self._known[1] > began:
                return True
            if now >= deadline:
                self._rest_until = now + _REST_S
            elif await self._turn.take(0):
                try:
                    await self._ask()
                finally:
                    self._turn.give()
            else:
                await self._runtime.signal().wait(_POLL_S)
        return False

    async def _ask(self) -> None:
        if isinstance(await self._router.publish(self._channel, b"", self._key), Exception):
            self._rest_until = perf_counter() + _REST_S
            return
        await self._runtime.signal().wait(_POLL_S)
        asked_at = perf_counter()
        (reply,) = await self._router.execute([(b"GET", self._key)])
        if isinstance(reply, bytes) and reply.isdigit():
            self._known = int(reply), asked_at
