"""A process that sends its share of the GET requests."""

import gc
import time
from collections import deque
from dataclasses import dataclass

import aiohttp

from cachectl.servers.http import (
    GONE,
    open_session,
    parse_url,
    status_of,
    visitors_headers,
    why_failed,
)
from cachectl.stampede.http.plan import HttpService
from cachectl.stampede.messages import Channel, Exchange, Report
from cachectl.stampede.pacing import Pacer
from cachectl.stampede.schedule import FIRST_ABSENT, Schedule
from cachectl.stampede.worker_process import work

MOST_ERRORS, OF_THE_LAST, MOST_WAITING = 10, 100, 500


@dataclass(frozen=True)
class HttpJob:
    service: HttpService
    schedule: Schedule
    is_burst: bool
    in_outage: bool = False


class _Sender:
    def __init__(self, job: HttpJob, session: aiohttp.ClientSession) -> None:
        self._job, self._session, self._url = job, session, parse_url(job.service.url(1))
        self._headers = visitors_headers(job.service.options, job.service.url(1))
        self._failed_at: deque[int] = deque(maxlen=MOST_ERRORS)  # by number of requests
        self._waiting = 0
        self.report = Report()
        self.pacer = Pacer(self.report, self._request)

    async def _request(self, id_: int) -> None:
        began_at = time.monotonic()
        if problem := await self._problem_with(id_):
            self._failed(problem)
        if self._job.in_outage:
            self.report.answers.append(Exchange(began_at, time.monotonic(), bool(problem)))

    async def _problem_with(self, id_: int) -> str | None:
        service, absent = self._job.service, id_ >= FIRST_ABSENT
        if self._waiting >= MOST_WAITING and not self._job.is_burst:
            self.report.stopped = f"{MOST_WAITING} requests of one process were waiting for answers"
        url = parse_url(service.url(id_)) if absent else self._url
        self._waiting += 1
        try:
            status = await status_of(self._session, url, self._headers)
        except (aiohttp.ClientError, OSError) as error:
            return why_failed(error)
        finally:
            self._waiting -= 1
        self.report.statuses[status] += 1
        if status < 300 or status in service.ok_statuses or (absent and status in GONE):
            return None
        return f"HTTP {status}"

    def _failed(self, why: str) -> None:
        report, failed_at = self.report, self._failed_at
        report.errors[why] += 1
        if self._job.in_outage:  # its errors are what is measured, and it is short
            return
        failed_at.append(report.finished)
        if len(failed_at) == MOST_ERRORS and report.finished - failed_at[0] < OF_THE_LAST:
            report.stopped = report.stopped or f"errors mounted ({why})"


async def _obey(channel: Channel) -> None:
    channel.send(None)
    while True:
        job: HttpJob = await channel.receive()
        async with open_session(job.service.options) as session:
            sender = _Sender(job, session)
            gc.freeze()  # a full collection would stall the schedule
            channel.send(None)
            await sender.pacer.run(job.schedule, await channel.receive())
        channel.send(sender.report)


def main() -> None:
    work(_obey)
