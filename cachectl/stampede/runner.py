"""Runs each scenario with each strategy, one after another, and cleans up after each."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from cachectl.bloom.draft import put_values
from cachectl.bloom.store import FilterStore
from cachectl.client import Settings
from cachectl.errors import CachectlError, CannotFinish
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.protocol.names import OWN
from cachectl.sandbox.processes import HOST
from cachectl.sandbox.proxy import FaultProxy
from cachectl.servers.scan import BATCH
from cachectl.servers.topology import Deployment
from cachectl.stampede.messages import (
    WARM_CONNECTIONS,
    Channel,
    CheckSetup,
    Go,
    Job,
    OriginCall,
    Report,
    Warm,
)
from cachectl.stampede.origin import OriginPool, Query, simulated
from cachectl.stampede.result import Run, conclude
from cachectl.stampede.scenarios import Scenario, Strategy
from cachectl.stampede.schedule import Schedule, present_ids, schedules, warm_ids
from cachectl.stampede.worker_pool import WorkerPool, hired

_LEAD_S = 0.03
_GRACE_S = 5  # beyond the origin's timeout; what has not finished by then is counted as such


@dataclass(frozen=True)
class Rig:
    processes: int = 4
    callers: int = 50
    seed: int = 1
    pool: int = 20
    timeout_s: float = 2.0
    app: str = ""
    query: Query | None = None  # None simulates the origin
    check_setup: bool = False  # of the application's own connection


@dataclass(frozen=True)
class RunResults:
    runs: list[Run]
    app_settings: Settings | None = None
    app_setup_fault: str | None = None


def run_all(
    deployment: Deployment,
    rig: Rig,
    pairs: Sequence[tuple[Scenario, Strategy]],
    progress: Callable[[int, int], None] = lambda *_: None,
) -> RunResults:
    async def run() -> RunResults:
        async with hired(rig.processes, "cachectl.stampede.worker", rig.app) as workers:
            settings, *_ = await workers.answers(rig.processes)
            (fault,) = await workers.order([CheckSetup()]) if rig.check_setup else [None]
            outcome = RunResults([], settings, fault)
            for scenario, strategy in pairs:
                outcome.runs.append(
                    await _Trial(deployment, rig, workers, scenario, strategy).run()
                )
                progress(len(outcome.runs), len(pairs))
            return outcome

    deployment.require_writable()
    return asyncio.run(run())


class _Trial:
    def __init__(
        self,
        deployment: Deployment,
        rig: Rig,
        workers: WorkerPool,
        scenario: Scenario,
        strategy: Strategy,
    ) -> None:
        self._deployment, self._rig, self._workers = deployment, rig, workers
        self._scenario, self._strategy = scenario, strategy
        self._token = secrets.token_hex(8)
        # One hash tag puts every key on one shard, which one proxy can then stand in for.
        self._prefix = f"{OWN}test:{{{self._token}}}:"
        self._node = deployment.node_for(self._prefix.encode())
        self._filter = FilterKeys(self._token, f"{OWN}test:{self._token}:")
        self._schedules = schedules(scenario, rig.processes, rig.callers, rig.seed)

    async def run(self) -> Run:
        scenario, rig, workers = self._scenario, self._rig, self._workers
        query = rig.query or simulated(scenario.latency_s)
        origin = OriginPool(query, rig.pool, rig.timeout_s, racing=scenario.name == "race")
        serving: set[asyncio.Task[None]] = set()

        async def serve(call: OriginCall, channel: Channel) -> None:
            try:
                channel.send(await origin.serve(call))
            except CachectlError as error:
                workers.fail(error)

        def on_call(call: OriginCall, channel: Channel) -> None:
            serving.add(task := asyncio.create_task(serve(call, channel)))
            task.add_done_callback(serving.discard)

        workers.on_call = on_call
        with self._keys(), self._route() as (address, proxy):
            await workers.order([self._job(address, *each) for each in enumerate(self._schedules)])
            if ids := warm_ids(scenario):
                await workers.order([Warm(ids, scenario.latency_s)], scenario.latency_s)
            start_at = time.monotonic() + _LEAD_S
            if proxy:
                _break_on_schedule(proxy, scenario.duration_s)
            length_s = scenario.duration_s + rig.timeout_s + scenario.latency_s + _GRACE_S
            go = Go(start_at, start_at + length_s)
            reports: list[Report] = await workers.order([go] * rig.processes, length_s)
            while serving:  # refreshes in the background
                await asyncio.wait(serving)
            await workers.order([None] * rig.processes)
        requests = sum(len(each.ids) for each in self._schedules)
        failed = sum(report.redis_errors for report in reports)
        if not proxy and failed > 0.2 * requests:
            raise CannotFinish(
                f"{failed:,} of the library's commands failed in the {scenario.name} scenario, so "
                "its figures would not be those of a working cache",
                "Is Redis or this machine overloaded? Also check that the Redis user has the ACL "
                "grants that cachectl.client needs.",
            )
        return conclude(scenario, self._strategy.name, requests, start_at, reports, origin.visits)

    def _job(self, address: RedisAddress, place: int, schedule: Schedule) -> Job:
        return Job(
            address,
            self._prefix,
            self._strategy,
            self._scenario.ttl_s,
            self._rig.seed * 1000 + place,
            schedule,
            self._rig.callers,
            racing=self._scenario.name == "race",
            bloom=(self._filter.name, self._filter.prefix) if self._strategy.guarded else None,
        )

    @contextlib.contextmanager
    def _keys(self) -> Iterator[None]:
        link, probe = self._node.open_link(), f"{self._prefix}0"
        link.call("SET", probe, "", "PX", 1000)
        link.call("EVAL", "return 1", 1, probe)
        ids = {0, *present_ids(self._scenario)}.union(*(each.ids for each in self._schedules))
        names: list[str | bytes] = [f"{self._prefix}{id_}" for id_ in ids]
        names += [f"{self._prefix}ready{n}" for n in range(WARM_CONNECTIONS)]
        try:
            if self._strategy.guarded:
                names.append(self._filter.live)
                store, ttl_s = (
                    FilterStore(self._deployment, self._filter),
                    self._scenario.duration_s + 60,
                )
                put_values(store, present_ids(self._scenario), ttl_s=ttl_s)
            yield
        except BaseException:
            self._workers.dismiss()  # or they would go on writing
            raise
        finally:
            with contextlib.suppress(CannotFinish):  # they all expire anyway
                for start in range(0, len(names), BATCH):
                    link.pipeline(("DEL", name) for name in names[start : start + BATCH])
            self._node.close_link(link)

    @contextlib.contextmanager
    def _route(self) -> Iterator[tuple[RedisAddress, FaultProxy | None]]:
        endpoint = self._node.endpoint
        # The URL's tuning is this command's, and must not pass for the application's.
        own = self._node.address
        address = RedisAddress((endpoint,), own.db, own.username, own.password, own.tls)
        route = own.route(endpoint)
        if self._scenario.name != "outage":
            yield replace(address, tunnels=own.tunnels), None
            return
        with FaultProxy((route.host, route.port) if route.port else route.host) as proxy:
            tls = address.tls and replace(address.tls, sni=address.tls.sni or endpoint.host)
            front = Endpoint(HOST, proxy.port)
            # A cluster announces the node's own address, which would lead around the proxy.
            tunnels = dict(own.tunnels) | {Endpoint(endpoint.host.lower(), endpoint.port): front}
            yield replace(address, endpoints=(front,), tls=tls, tunnels=(*tunnels.items(),)), proxy


def _break_on_schedule(proxy: FaultProxy, duration_s: float) -> None:
    for share, change in ((0.1, proxy.kill), (0.3, proxy.freeze), (0.7, proxy.restore)):
        asyncio.get_running_loop().call_later(_LEAD_S + share * duration_s, change)
