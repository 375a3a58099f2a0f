"""Starts each request at its planned time, whether or not earlier ones have been answered."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from hdrh.histogram import HdrHistogram

from cachectl.stampede.messages import HISTOGRAM, Go, Report
from cachectl.stampede.schedule import Schedule

_MOST_IN_FLIGHT = 20_000  # further requests are never begun, and count as unfinished


class Pacer:
    """`request` is given an id, and counts its own errors in the report."""

    def __init__(self, report: Report, request: Callable[[int], Awaitable[None]]) -> None:
        self._report, self._request = report, request
        self._latency, self._lateness = HdrHistogram(*HISTOGRAM), HdrHistogram(*HISTOGRAM)

    async def run(self, schedule: Schedule, order: Go) -> None:
        """Once the report says why it `stopped`, no more requests begin."""
        running, report = set[asyncio.Task[None]](), self._report
        for number, (start_s, id_) in enumerate(zip(schedule.starts_s, schedule.ids, strict=True)):
            planned_at, now = order.start_at + start_s, time.monotonic()
            if planned_at > now or number % 64 == 63:
                await asyncio.sleep(max(planned_at - now, 0))
            if now > order.give_up_at or report.stopped:
                break
            if len(running) < _MOST_IN_FLIGHT:
                running.add(task := asyncio.create_task(self._timed(id_, planned_at)))
                task.add_done_callback(running.discard)
        if running:
            await asyncio.wait(running, timeout=max(order.give_up_at - time.monotonic(), 0))
        for task in list(running):
            task.cancel()
        report.latency, report.lateness = self._latency.encode(), self._lateness.encode()

    async def _timed(self, id_: int, planned_at: float) -> None:
        report = self._report
        report.last_start_at = time.monotonic()
        report.begun += 1
        self._lateness.record_value(_microseconds(report.last_start_at - planned_at))
        await self._request(id_)
        # From the planned start: a request that could not even begin on time was kept waiting.
        self._latency.record_value(_microseconds(time.monotonic() - planned_at))
        report.finished += 1


def _microseconds(seconds: float) -> int:
    return min(max(round(seconds * 1e6), 1), HISTOGRAM[1])
