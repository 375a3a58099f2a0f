"""Asks which keys a full server gives up first, so that locks and marks are not among them."""

import math
import re
from time import perf_counter

from cachectl.client.transport.router import Router
from cachectl.protocol.faults import ConnectionFault

_ASK_EVERY_S = 10
# The last argument of the entry script's steps.
BY_TTL, BY_FREQUENCY, BY_NEITHER = b"ttl", b"lfu", b""


class EvictionPolicy:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._asked_at = -math.inf
        self.known = BY_TTL  # where the server will not say; a long TTL needs no further rights

    async def current(self) -> bytes:
        if perf_counter() - self._asked_at < _ASK_EVERY_S:
            return self.known
        (info,) = await self._router.execute([(b"INFO", b"memory")])
        if not isinstance(info, ConnectionFault):
            self._asked_at = perf_counter()
        if isinstance(info, bytes) and (
            found := re.search(rb"maxmemory_policy:\w+-(\w+)|noeviction", info)
        ):
            self.known = found[1] if found[1] in (BY_TTL, BY_FREQUENCY) else BY_NEITHER
        return self.known
