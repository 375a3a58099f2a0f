"""What stands behind the cache: a finite pool in front of a query, real or simulated."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cachectl.stampede.messages import OriginAnswer, OriginCall
from cachectl.stampede.schedule import FIRST_ABSENT

Query = Callable[[int], Awaitable[None]]  # raises TimeoutError if it was cancelled for its time


@dataclass(frozen=True, slots=True)
class Visit:
    id: int
    arrived_at: float
    left_at: float
    served: bool  # or else it never got a connection


def simulated(latency_s: float) -> Query:
    return lambda _: asyncio.sleep(latency_s)


class OriginPool:
    """For one run. The query is only load: rows and their versions are decided here."""

    def __init__(self, query: Query, pool: int, timeout_s: float, *, racing: bool) -> None:
        self._query, self._timeout_s, self._racing = query, timeout_s, racing
        self._pool = asyncio.Semaphore(pool)
        self._written: set[int] = set()
        self.visits: list[Visit] = []

    async def serve(self, call: OriginCall) -> OriginAnswer:
        arrived_at, served = time.monotonic(), False
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._pool.acquire()
            served, written = True, call.id in self._written
            if self._racing:  # the write comes just after the first read of each row
                self._written.add(call.id)
            try:
                await self._query(call.id)
            finally:
                self._pool.release()
        except TimeoutError:
            return OriginAnswer(call.number, timed_out=True)
        finally:
            self.visits.append(Visit(call.id, arrived_at, time.monotonic(), served))
        version = None if call.id >= FIRST_ABSENT else int(written)
        return OriginAnswer(call.number, version, overtaken=self._racing and not written)
