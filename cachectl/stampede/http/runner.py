"""Runs each scenario against the service, between two readings of the counters."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cachectl.config import DeclaredFamily
from cachectl.errors import CannotFinish
from cachectl.keynames import globs
from cachectl.keynames.masking import mask
from cachectl.servers.announcing import announce_eviction
from cachectl.servers.topology import Deployment
from cachectl.stampede.http.fills import Fills, watching_fills
from cachectl.stampede.http.pause import PauseEffect, effect_of, pausable, pause
from cachectl.stampede.http.plan import (
    AFTER_PAUSE_S,
    BEFORE_PAUSE_S,
    FIELD,
    HttpService,
    schedules_for,
)
from cachectl.stampede.http.statistics import Count, StatementCounter, TransactionCounter
from cachectl.stampede.http.worker import HttpJob
from cachectl.stampede.messages import Go, Report
from cachectl.stampede.result import Run, conclude
from cachectl.stampede.scenarios import Scenario
from cachectl.stampede.schedule import FIRST_ABSENT, Schedule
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
    stopped: str | None
    fills: int | None = None
    counted_by: str | None = None
    notes: Sequence[str] = ()
    proves_nothing: str | None = None  # why the service may not have been put to the test
    distinct_ids: int = 1
    load_s: float | None = None
    shared_misses: int = 0
    pause: PauseEffect | None = None


def run_http(
    rig: HttpRig, scenarios: Sequence[Scenario], progress: Callable[[int, int], None]
) -> list[HttpRun]:
    """It leaves out the scenarios after one that had to stop."""
    runs: list[HttpRun] = []
    for scenario in scenarios:
        runs.append((_outage if scenario.name == "outage" else _run)(rig, scenario))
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
        notes.append(
            "Postgres counted no queries, though values were stored in Redis. Does --dsn name the "
            "service's database?"
        )
        count = None
    if (count is None or count.calls is None) and fills:
        count = _from_fills(fills, notes)
    calls = count.calls if count else None
    sent = _concluded(scenario, shares, start_at, reports)
    if scenario.name == "penetration" and sent.statuses[200]:
        notes.append("Ids that should not exist were answered with 200.")
    idle = _IDLE.get(scenario.name) if calls == 0 else None
    if never_there and not sent.run.errors:
        idle = (
            f"{mask(never_there[0])} was not in Redis before or after the run; is it this page's "
            "key?"
        )
    fills = fills or Fills()
    return replace(
        sent,
        run=replace(sent.run, origin_calls=calls),
        fills=fills.count,
        counted_by=count.source if count and calls is not None else None,
        notes=notes,
        proves_nothing=idle,
        distinct_ids=len({id_ for share in shares for id_ in share.ids if id_ >= FIRST_ABSENT})
        or 1,
        load_s=fills.load_s,
        shared_misses=fills.shared_misses,
    )


def _concluded(
    scenario: Scenario, shares: Sequence[Schedule], start_at: float, reports: list[Report]
) -> HttpRun:
    """As far as the workers alone can tell."""
    stopped = next(filter(None, (each.stopped for each in reports)), None)
    requests = sum(r.begun for r in reports) if stopped else sum(len(each.ids) for each in shares)
    run = conclude(scenario, "http", requests, start_at, reports, [])
    run = replace(run, origin_calls=None, stale_reads=None, misses=None, expiries=None, load=None)
    return HttpRun(run, sum((each.statuses for each in reports), Counter[int]()), stopped)


def _outage(rig: HttpRig, scenario: Scenario) -> HttpRun:
    assert rig.redis
    seconds, span = scenario.duration_s - AFTER_PAUSE_S, (0.0, 0.0)

    def freeze() -> None:
        nonlocal span
        span = pause(nodes, seconds)

    with pausable(rig.redis) as nodes:
        before, doubt = _before_the_outage(rig, rig.redis, scenario)
        shares = schedules_for(scenario, rig.processes, rig.callers, rig.seed)
        if rig.database:
            rig.database.begin()
        start_at, reports = asyncio.run(_send(rig, scenario, shares, freeze))
    sent = _concluded(scenario, shares, start_at, reports)
    answers = sorted(answer for report in reports for answer in report.answers)
    effect = effect_of(seconds, span, answers, before.run.latency_ms["p50"])
    sent = replace(sent, pause=effect, proves_nothing=doubt)
    if not rig.database:
        return sent
    count = rig.database.end()
    return replace(
        sent,
        run=replace(sent.run, origin_calls=count.calls),
        counted_by=None if count.calls is None else count.source,
        notes=[f"Postgres: {count.remark}."] if count.remark else [],
    )


def _before_the_outage(
    rig: HttpRig, redis: Deployment, outage: Scenario
) -> tuple[HttpRun, str | None]:
    """The same load with Redis well; and why pausing this Redis may prove nothing."""
    scenario = replace(outage, name="expiry", duration_s=BEFORE_PAUSE_S)
    shares = schedules_for(scenario, rig.processes, rig.callers, rig.seed)
    with watching_fills(redis, rig.families, _own_keys(rig, scenario), of_reads=True) as seen:
        before = _concluded(scenario, shares, *asyncio.run(_send(rig, scenario, shares)))
    if why := before.stopped or next(iter(before.run.errors), None):
        raise CannotFinish(f"Redis was not paused, since the service fails even now: {why}")
    if seen.reads:
        return before, None
    return before, f"the page was not seen to read this Redis ({seen.problem or 'not its keys'})"


def _own_keys(rig: HttpRig, scenario: Scenario) -> list[str]:
    """Patterns for the keys that --evict names, with the ids that this scenario asks for."""
    if scenario.name != "penetration":
        return [globs.to_text(globs.quote(key)) for key in rig.evict]
    pieces = (map(unescape, template.split(FIELD)) for template in rig.evict_templates)
    return [globs.to_text(b"*".join(map(globs.quote, each))) for each in pieces]


async def _send(
    rig: HttpRig,
    scenario: Scenario,
    shares: Sequence[Schedule],
    when_ready: Callable[[], None] = lambda: None,
) -> tuple[float, list[Report]]:
    is_burst, in_outage = not scenario.duration_s, scenario.name == "outage"
    async with hired(rig.processes, "cachectl.stampede.http.worker") as workers:
        await workers.answers(rig.processes)
        await workers.order([HttpJob(rig.service, s, is_burst, in_outage) for s in shares])
        when_ready()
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
        notes.append(
            "Redis cannot show whether a request that stored nothing reached the database. Add "
            "--dsn to count those."
        )
        return Count(None, "redis")
    return Count(fills.count, "redis")
