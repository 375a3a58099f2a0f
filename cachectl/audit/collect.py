"""Reads a deployment into a snapshot. Nothing here writes, and nothing judges."""

import contextlib
import ipaddress
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cachectl.audit.languages import other_languages
from cachectl.audit.refills import refilled_by
from cachectl.audit.snapshot import Client, NodeSnapshot, SlowCall, Snapshot
from cachectl.bloom.health import FilterHealth, list_filters
from cachectl.errors import CachectlError, CannotFinish
from cachectl.keynames import globs
from cachectl.keyspace.classify import classified
from cachectl.keyspace.summary import Keyspace
from cachectl.keyspace.survey import Progress, SurveyOptions, survey
from cachectl.protocol.faults import ConnectionFault, Refusal
from cachectl.protocol.names import FILTERS_KEY
from cachectl.servers.clients import client_list
from cachectl.servers.info import Info
from cachectl.servers.interrupts import deferred_interrupt
from cachectl.servers.link import CLIENT_NAME, Link
from cachectl.servers.pasteable import Pasteable
from cachectl.servers.slowlog import read_slowlog
from cachectl.servers.topology import Deployment, Node, connect
from cachectl.traffic.counters import counted, read_reports
from cachectl.traffic.result import FamilyTraffic, Traffic

# By name, because `CONFIG GET *` would fetch passwords.
_SETTINGS = (
    "maxmemory-samples maxclients activedefrag active-defrag-ignore-bytes save timeout bind "
    "protected-mode slowlog-log-slower-than maxmemory-policy"
)
_LEAST_RATE_WINDOW_S = 1.0
_MOST_DATABASES = 64
_LEAST_SAMPLE = 1000
# How long a high reading may take to pass. jemalloc returns free pages in 10 to 15 seconds.
_SETTLES_IN_S = {"allocator_frag": 3, "allocator_rss": 18}
_SETTLES_WITHOUT_JEMALLOC_IN_S = {"mem_fragmentation": 3}
_HIGH_RATIO, _HIGH_BYTES = 1.4, 20 << 20


def collect(
    deployment: Deployment,
    paste: Pasteable,
    options: SurveyOptions,
    progress: Progress = lambda *_: None,
    observed: Traffic | None = None,
) -> Snapshot:
    def open_database(db: int) -> Deployment:
        return connect(replace(deployment.address, db=db), deployment.nodes[0].timeout_s)

    started = time.monotonic()
    nodes = [_read_node(node, deployment.mode == "cluster") for node in deployment.nodes]
    reports, filters = read_reports(deployment), _read_filters(deployment)
    keyspace = survey(deployment, options, progress)
    if keyspace.failure and not keyspace.examined and deployment.mode != "cluster":
        raise CannotFinish(keyspace.failure)
    finished = not (keyspace.failure or keyspace.interrupted)
    if observed:
        keyspace, observed = _judged_together(keyspace, observed)
    snapshot = Snapshot(
        deployment.mode,
        tuple(nodes),
        keyspace,
        replace(paste, provider=deployment.provider),
        tuple(deployment.unreachable),
        deployment.unassigned_slots,
        0,
        observed,
        tuple(reports),
        counted(reports, (), options.families),
        *filters,
    )
    if observed and finished:
        refills = refilled_by(deployment, keyspace, observed, options.max_load)
        languages = other_languages(deployment, keyspace, observed, options.max_load)
        snapshot = replace(snapshot, refilled_by=refills, other_languages=languages)
    snapshot = with_other_databases(snapshot, open_database, options, progress, finished)
    later = tuple(
        _with_later_memory(_with_eviction_rate(seen, node, finished), node, finished)
        for seen, node in zip(nodes, deployment.nodes, strict=True)
    )
    return replace(snapshot, nodes=later, took_s=time.monotonic() - started)


def _judged_together(keyspace: Keyspace, observed: Traffic) -> tuple[Keyspace, Traffic]:
    """Gives a family one kind, from its keys and its traffic both."""
    usage = {each.family.pattern: each.usage for each in observed.families if each.signs}
    judged = {s.pattern: classified(s, usage.get(s.pattern)) for s in keyspace.families}

    def as_stored(traffic: FamilyTraffic) -> FamilyTraffic:
        pattern = traffic.family.pattern
        if pattern not in judged and "*" not in pattern and not traffic.family.role.marked:
            # A few reads may not show that a word is an id.
            wider = (each for each in judged if globs.alike(each, pattern))
            pattern = max(wider, key=len, default=pattern)
        if pattern not in judged:
            return traffic
        family = replace(judged[pattern].family, pattern=traffic.family.pattern)
        return replace(traffic, family=family)

    return (
        replace(keyspace, families=tuple(judged[stats.pattern] for stats in keyspace.families)),
        replace(observed, families=tuple(map(as_stored, observed.families))),
    )


def with_other_databases(
    snapshot: Snapshot,
    open_database: Callable[[int], Deployment],
    options: SurveyOptions,
    progress: Progress,
    finished: bool,
) -> Snapshot:
    """They share one more sample."""
    counts = snapshot.other_databases()
    examined: dict[int, Keyspace] = {}
    unexamined: dict[int, str] = {}
    for db, keys in counts.items():
        if not finished or len(examined) >= _MOST_DATABASES:
            why = f"only {_MOST_DATABASES} others are" if finished else "the audit was cut short"
            unexamined[db] = why
            continue
        share = keys / sum(counts.values())
        sample = options.sample and max(round(options.sample * share), _LEAST_SAMPLE)
        try:
            with open_database(db) as other:
                examined[db] = survey(other, replace(options, sample=sample), progress)
        except CachectlError as error:
            unexamined[db] = str(error)
        else:
            finished = not examined[db].interrupted
    if any(keyspace.interrupted for keyspace in examined.values()):
        snapshot = replace(snapshot, keyspace=replace(snapshot.keyspace, interrupted=True))
    return replace(snapshot, other_keyspaces=examined, unexamined=unexamined)


def _read_filters(deployment: Deployment) -> tuple[tuple[FilterHealth, ...], str | None]:
    try:
        return tuple(list_filters(deployment)) if deployment.may_hold(FILTERS_KEY) else (), None
    except CannotFinish as error:
        return (), str(error)


def _read_node(node: Node, clustered: bool) -> NodeSnapshot:
    missing = {"info": node.info_problem} if node.info_problem else {}

    def ask(part: str, command: str, *arguments: str | int) -> Any:
        if part in missing:
            return None
        reply = node.link.attempt(*command.split(), *arguments)
        if isinstance(reply, Refusal):
            missing[part] = reply.reason(command)
            return None
        return reply

    settings = [ask("config", "CONFIG GET", name) for name in _SETTINGS.split()]
    clients, slowlog = client_list(node), read_slowlog(node, 128)
    if isinstance(clients, str):
        missing["clients"], clients = clients, []
    if isinstance(slowlog, str):
        missing["slowlog"], slowlog = slowlog, []
    now_s = node.now_ms() / 1000
    cluster = ask("cluster", "CLUSTER INFO") if clustered else None
    config = {pair[0].decode(): pair[1].decode(errors="replace") for pair in settings if pair}
    return NodeSnapshot(
        node.endpoint,
        node.info,
        config=config,
        # A service whose CONFIG takes a short list leaves the policy off it.
        takes_settings="maxmemory-policy" in config,
        clients=_clients(clients),
        slow_calls=tuple(
            SlowCall(e.command, now_s - e.at_s, e.took_s) for e in slowlog if not e.is_ours
        ),
        cluster=Info.parse(cluster or b""),
        round_trip_s=node.round_trips_s[len(node.round_trips_s) // 2],
        open_to_anyone=_answers_strangers(node),
        reached_locally=_is_local(node),
        missing=missing,
    )


def _clients(rows: list[dict[str, str]]) -> tuple[Client, ...]:
    return tuple(
        Client(
            int(row["id"]), int(row.get("idle", 0)), int(row.get("omem", 0)), row.get("flags", "")
        )
        for row in rows
        if "id" in row and row.get("name") != CLIENT_NAME
    )


def _answers_strangers(node: Node) -> bool:
    address = node.address
    tls = address.tls and replace(address.tls, cert=None, key=None)
    stranger = replace(address, username=None, password=None, db=0, tls=tls)
    with (
        contextlib.suppress(CachectlError),
        contextlib.closing(Link(node.endpoint, stranger, node.timeout_s)) as link,
    ):
        return not isinstance(link.attempt("DBSIZE"), Refusal)
    return False


def _is_local(node: Node) -> bool:
    if not node.endpoint.port:
        return True
    return ipaddress.ip_address(node.link.socket.getpeername()[0]).is_loopback


def _with_eviction_rate(snapshot: NodeSnapshot, node: Node, finished: bool) -> NodeSnapshot:
    before = node.info.number("evicted_keys")
    if not before:
        return snapshot
    if finished:
        time.sleep(max(node.info_read_at + _LEAST_RATE_WINDOW_S - time.monotonic(), 0))
        with contextlib.suppress(ConnectionFault):
            after = Info.parse(node.link.call("INFO", "stats")).need("evicted_keys")
            rate = max(after - before, 0) / (time.monotonic() - node.info_read_at)
            return replace(snapshot, evictions_per_s=rate)
    return replace(snapshot, missing={**snapshot.missing, "evictions": "the audit was cut short"})


def _with_later_memory(snapshot: NodeSnapshot, node: Node, finished: bool) -> NodeSnapshot:
    jemalloc = "jemalloc" in node.info.text("mem_allocator")
    while finished and not node.info_problem:
        try:
            later = Info.parse(node.link.call("INFO", "memory"))
        except CannotFinish:
            break
        waited_s = time.monotonic() - node.info_read_at
        if not any(
            waited_s < settles_s
            and later.sum_of_shown(f"{figure}_ratio") >= _HIGH_RATIO
            and later.sum_of_shown(f"{figure}_bytes") >= _HIGH_BYTES
            for figure, settles_s in (
                _SETTLES_IN_S if jemalloc else _SETTLES_WITHOUT_JEMALLOC_IN_S
            ).items()
        ):
            return replace(snapshot, later_memory=later)
        with deferred_interrupt() as interrupt:
            time.sleep(0.25)
        finished = not interrupt.is_set()
    return snapshot
