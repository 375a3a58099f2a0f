"""Runs each scenario against the service, between two readings of the counters."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cachectl.config import DeclaredFamily
from cachectl.keynames import globs
from cachectl.keynames.masking import mask
from cachectl.servers.announcing import announce_eviction
from cachectl.servers.topology import Deployment
from cachectl.stampede.http.fills import Fills, watching_fills
from cachectl.stampede.http.plan import FIELD, HttpService, schedules_for
from cachectl.stampede.http.statistics import Count, StatementCounter, TransactionCounter
from cachectl.stampede.http.worker import HttpJob
from cachectl.stampede.messages import Go, Report
from cachectl.stampede.result import Run, conclude
from cachectl.stampede.scenarios import Scenario
from cachectl.stampede.schedule import Schedule
from cachectl.stampede.worker_pool import hired
from cachectl.text import unescape

_LEAD_S = 0.05
_SPREADS_S = 0.2  # for an eviction to reach copies in processes, and for the last store to land
_IDLE = {
    "cold": "nothing reached the database, so the page was not cold; --evict deletes its keys",
    "expiry": "nothing reached the database, so the page did not expire; check --ttl",
}


@dataclass(frozen=True)
class HttpRig:
    service: HttpService
    processes: int
    callers: int
    seed: int
    evict: Sequence[bytes] = ()
    families: Sequence[DeclaredFamily] = ()
    redis: Deployment | None = None
    database: StatementCounter | TransactionCounter | None = None
    evict_templates: Sequence[str] = ()  # as typed, with any {id}


@dataclass(frozen=True)
class HttpRun:
    run: Run
    statuses: Counter[int]
    fills: int | None
    counted_by: str | None
    stopped: str | None
    notes: Sequence[str]
    proves_nothing: str | None  # why the service may not have been put to the test


def run_http(
    rig: HttpRig, scenarios: Sequence[Scenario], progress: Callable[[int, int], None]
) -> list[HttpRun]:
    """It leaves out the scenarios after one that had to stop."""
    runs: list[HttpRun] = []
    for scenario in scenarios:
        runs.append(_run(rig, scenario))
        progress(len(runs), len(scenarios))
        if runs[-1].stopped:
            break
    return runs


def _run(rig: HttpRig, scenario: Scenario) -> HttpRun:
    evict, redis = rig.evict if scenario.name == "cold" else (), rig.redis
    shares = schedules_for(scenario, rig.processes, rig.callers, rig.seed)
    if rig.database:
        rig.database.begin()
    never_there = [key for key in evict if redis and not _delete(redis, key)]
    own = _own_keys(rig, scenario)
    with watching_fills(redis, rig.families, own) if redis else contextlib.nullcontext() as fills:
        start_at, reports = asyncio.run(_send(rig, scenario, shares))
        time.sleep(_SPREADS_S if redis else 0)
    never_there = [key for key in never_there if redis and not _ask(redis, "EXISTS", key)]
    count = rig.database.end() if rig.database else None
    notes = [f"Postgres: {count.remark}."] if count and count.remark else []
    notes += (
        [f"Fills were not counted in Redis: {fills.problem}."] if fills and fills.problem else []
    )
    if count and count.calls == 0 and fills and fills.count:
        notes.append("Postgres counted nothing, though values were stored. Is --dsn the right one?")
        count = None
    if (count is None or count.calls is None) and fills:
        count = _from_fills(fills, notes)
    calls = count.calls if count else None
    stopped = next(filter(None, (each.stopped for each in reports)), None)
    requests = sum(r.begun for r in reports) if stopped else sum(len(each.ids) for each in shares)
    run = conclude(scenario, "http", requests, start_at, reports, [])
    statuses = sum((each.statuses for each in reports), Counter[int]())
    if scenario.name == "penetration" and statuses[200]:
        notes.append("Ids that should not exist were answered with 200.")
    idle = _IDLE.get(scenario.name) if calls == 0 else None
    if never_there and not run.errors:
        idle = (
            f"{mask(never_there[0])} was in Redis neither before nor after; is it this page's key?"
        )
    return HttpRun(
        replace(run, origin_calls=calls, stale_reads=None, misses=None, expiries=None, load=None),
        statuses,
        fills.count if fills else None,
        count.source if count and calls is not None else None,
        stopped,
        notes,
        idle,
    )


def _own_keys(rig: HttpRig, scenario: Scenario) -> list[str]:
    """Patterns for the keys that --evict names, with the ids that this scenario asks for."""
    if scenario.name != "penetration":
        return [globs.to_text(globs.quote(key)) for key in rig.evict]
    pieces = (map(unescape, template.split(FIELD)) for template in rig.evict_templates)
    return [globs.to_text(b"*".join(map(globs.quote, each))) for each in pieces]


async def _send(
    rig: HttpRig, scenario: Scenario, shares: Sequence[Schedule]
) -> tuple[float, list[Report]]:
    async with hired(rig.processes, "cachectl.stampede.http.worker") as workers:
        await workers.answers(rig.processes)
        await workers.order([HttpJob(rig.service, s, not scenario.duration_s) for s in shares])
        start_at = time.monotonic() + _LEAD_S
        length_s = scenario.duration_s + rig.service.options.timeout_s + 1
        go = Go(start_at, start_at + length_s)
        return start_at, await workers.order([go] * rig.processes, length_s)


def _ask(redis: Deployment, command: str, key: bytes) -> object:
    return redis.node_for(key).link.call(command, key)


def _delete(redis: Deployment, key: bytes) -> bool:
    was_there = _ask(redis, "UNLINK", key)
    announce_eviction(redis.node_for(key).link, redis.address.db, [key.decode(errors="replace")])
    return bool(was_there)


def _from_fills(fills: Fills, notes: list[str]) -> Count:
    """A miss with no store after it may have reached the database, or a Bloom filter."""
    if fills.count is None:
        return Count(None, "redis")
    if fills.unfilled_misses or not fills.count:
        notes.append("Redis cannot show what a request did that stored nothing; --dsn can.")
        return Count(None, "redis")
    return Count(fills.count, "redis")
